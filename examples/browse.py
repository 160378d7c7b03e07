"""Print a page's title. Run it in a jail, with Playwright and Chromium installed:

jail run -p browser --allow-host example.com -- python3 browse.py https://example.com
"""

import os
import shutil
import sys

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    browser = playwright.chromium.launch(
        executable_path=shutil.which("chromium"), proxy={"server": os.environ["HTTPS_PROXY"]}
    )
    page = browser.new_page()
    page.goto(sys.argv[1])
    print(page.title())
