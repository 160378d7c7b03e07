"""A jail on an image."""

import images
from support import sh


def test_an_image_replaces_the_system_under_a_disposable_layer():
    script = "cat /etc/os-release; mkdir /app && echo new > /usr/bin/x && rm /usr/bin/vi"
    for _ in range(2):
        result = sh(script + "; ls /usr", "task", image=images.tiny())
        assert (result.stdout, result.stderr) == ("ID=tiny\nbin\n", "")
