"""Working in a jail on an image."""

import contextlib
import json
import os
import shlex
import subprocess
import tarfile

import images
import pytest
from support import JAIL, sh

import jail
from jail import places
from jail.features.images import subordinate
from jail.features.images.plan import settings
from jail.features.images.storage import changes, rights, store


def on_top(name, fill=lambda root: None, **config):
    """A new layer on an image, which keeps its name."""
    state = places.state_dir()
    with changes.work_directory(state) as work:
        os.mkdir(upper := f"{work}/upper")
        fill(upper)
        changes.add(state, upper, store.find(state, name)._replace(**config), name).release()
    return name


def test_the_images_environment_and_directory_are_honoured(ws, profile):
    env = (("PATH", "/opt/bin:/bin"), ("MODE", "image"), ("https_proxy", "http://example.com"))
    image = on_top(images.tiny(), env=env, working_dir="/app/src")
    script = "echo $PWD $PATH $MODE $HOME $USER; touch ~/x"
    assert sh(script, "task", image=image, root=True).stdout.split() == [
        *("/app/src", "/opt/bin:/bin", "image", "/root")
    ]
    result = sh(script, image=image, env={"MODE": "mine"})
    assert result.stdout.split()[:4] == [str(ws), "/opt/bin:/bin", "mine", "/home/jail"]
    assert result.exit_code == 0
    assert "127.0.0.1" in sh("echo $https_proxy", image=image, allow_host=["example.com"]).stdout
    with jail.Jail("task", image=image) as j:
        j.write_file("notes", "text")
        assert j.run(["cat", "/app/src/notes"]).stdout == b"text"
    on_top(image, working_dir="/workspace/new")
    assert sh("pwd", "task", image=image).stdout == "/workspace/new\n"
    assert sh("pwd", "task", image=images.tiny("plain")).stdout == "/workspace\n"
    assert sh("pwd", profile('workspace.mode = "none"'), image="plain").stdout == "/\n"


def test_a_lasting_home_is_the_home_on_an_image():
    grants = {"image": images.tiny(), "root": True, "home": "kept"}
    sh("echo login > ~/token", "task", **grants)
    assert sh("cat ~/token", "task", **grants).stdout == "login\n"


def test_musl_and_an_image_without_a_shell(cli):
    assert jail.run(["hello"], "task", image=images.musl()).stdout == b"hello\n"
    done = cli("run", "-p", "task", "--image", images.shell_less(), "--root", "--", "/hello")
    assert (done.stdout, done.stderr) == ("hello\n", "")


def test_a_named_jail_keeps_its_layer(cli, named):
    named("--image", images.tiny(), "--root")
    assert cli("exec", "work", "--", "sh", "-c", "echo kept > /note").returncode == 0
    assert cli("exec", "work", "--", "cat", "/note").stdout == "kept\n"


def test_a_command_gets_a_terminal(terminal):
    command = shlex.join([*JAIL, "run", "-p", "task", "--image", images.tiny(), "--root", "tty"])
    terminal.type(f"{command}\n")
    terminal.expect("/dev/pts/0")


def test_layers_merge_and_a_name_can_move():
    def change(upper):
        os.makedirs(f"{upper}/usr/bin")
        os.mknod(f"{upper}/usr/bin/vi", 0o020000, 0)
        os.mkdir(f"{upper}/etc")
        os.setxattr(f"{upper}/etc", "user.overlay.opaque", b"y")

    assert sh("test -e /bin/vi", "task", image=images.tiny()).exit_code == 0
    on_top("tiny", change)
    for _ in range(30):
        on_top("tiny")
    with jail.Jail("task", image="tiny", root=True) as j:
        assert b"os-release" not in (names := j.run(["ls", "/etc"]).stdout) and b"passwd" in names
        assert j.run(["vi"]).status == "not_found" and not j.why("exec", "vi").allowed


def test_jails_own_files_are_editable_and_stay_out_of_the_layer(home):
    with jail.Jail("dev", image=images.tiny(), allow_host=["example.com"]) as j:
        (upper,) = home.glob(".local/state/jail/layers/*/upper")
        assert j.run(["sh", "-ec", "whoami; cat /etc/hosts $SSL_CERT_FILE"]).exit_code == 0
        assert not list(upper.iterdir())
        j.run(["sed", "-i", "1d", "/etc/hosts", "/etc/passwd"], check=True)
        assert sorted(os.listdir(upper / "etc")) == ["hosts", "passwd"]


def test_explanations_speak_of_the_image(secret):
    with jail.Jail("task", image=images.tiny()) as j:
        for argv in (["python3"], ["sh", "-c", "python3"], ["cat", "/etc/debian_version"]):
            result = j.run(argv)
            assert result.exit_code != 0 and not result.hints and "host" not in str(result.warnings)
        assert "the image tiny does not have it" in j.run(["git"]).warnings[0]
        assert j.why("write", "/usr/bin/x").allowed and j.why("exec", "ls").allowed
        with pytest.raises(FileNotFoundError):
            j.read_file("/etc/shadow")
        j.write_file("/bin/tool", "#!/bin/bash\n")
        assert j.run(["tool"]).exit_code in (126, 127)
        j.run(["chmod", "+x", "/bin/tool"])
        assert "interpreter /bin/bash is not in the image" in j.run(["tool"]).warnings[0]
        assert j.run(["cat", str(secret)]).hints[0].fix == ("--read", str(secret))
        assert j.run(["sh", "-c", "sudo true"]).hints[0].fix == ("--root",)
    assert "not to the image's" in sh(":", image="tiny", hide=["/etc/os-release"]).warnings[0]


def test_what_cannot_work_is_refused_by_name(cli):
    with pytest.raises(jail.ProfileError, match="there is no image nothing"):
        sh("true", image="nothing")
    with pytest.raises(jail.ProfileError, match=r"allowlist.*-p task"):
        jail.run(["ls"], "reader", image=images.tiny())
    with pytest.raises(jail.ProfileError, match="--user"):
        jail.Jail("dev", image="tiny", user="nobody")
    plan = json.loads(
        cli("run", "-p", "task", "--image", "tiny", "--dry-run", "--json", "ls").stdout
    )
    assert plan["mounts"]["/"].startswith("image sha256:") and "/usr" not in plan["files"]


def test_the_images_own_bundle_gains_the_proxys_authority(profile, monkeypatch, home):
    def fill(root):
        (images.tiny_tree(root) / "etc/ssl/certs").mkdir(parents=True)
        (root / "etc/ssl/certs/ca-certificates.crt").write_text("the image's own\n")
        (root / "etc/ssl/cert.pem").symlink_to("certs/ca-certificates.crt")

    monkeypatch.setenv("TOKEN", "fake-token-value")
    path = profile('[[network.credentials]]\nenv = "TOKEN"\nhosts = ["example.com"]', "task")
    with jail.Jail(path, image=images.imported(fill, "trusting")) as j:
        own, _, authority = j.read_file("/etc/ssl/cert.pem").partition(b"\n")
        assert own == b"the image's own" and authority.count(b"BEGIN CERTIFICATE") == 1
        assert j.read_file("/run/jail/ca.pem").endswith(own + b"\n" + authority)


def fill_mirror(site, scratch, *packages):
    """With `packages` and all else that they need on the test image, from the host's own mirror."""
    with tarfile.open(images.debian_tarball()) as archive:
        (scratch / "status").write_bytes(archive.extractfile("./var/lib/dpkg/status").read())
    (site / "partial").mkdir()
    settings = (f"Dir::State::status={scratch}/status", f"Dir::Cache::archives={site}")
    command = ["apt-get", *(f"-o{each}" for each in settings), "-oDebug::NoLocking=1", "-qq"]
    subprocess.run([*command, "install", "-d", "--no-install-recommends", *packages], check=True)
    index = subprocess.check_output([images.program("dpkg-scanpackages"), "."], cwd=site)
    (site / "Packages").write_bytes(index)


@pytest.mark.slow
def test_apt_and_pip_install_real_packages(site, serve, tmp_path):
    packages = "cron jq sudo python3-pip python3-setuptools-whl"
    fill_mirror(site, tmp_path, *packages.split())
    mirror = f"localhost:{serve(tls=True).port}"
    script = f"""set -e; export DEBIAN_FRONTEND=noninteractive
        rm -rf /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*proxy*
        echo 'deb [trusted=yes] https://{mirror}/ ./' > /etc/apt/sources.list
        apt-get update; apt-get install -y --no-install-recommends {packages}
        pip install --break-system-packages --no-index -I /usr/share/python-wheels/setuptools-*.whl
        useradd -m worker; echo '{{"a": 7}}' | sudo jq .a; stat -c %a /etc/sudoers /usr/bin/sudo
        dpkg --audit"""
    result = sh(script, "task", image=images.debian(), root=True, allow_host=[mirror])
    assert result.exit_code == 0, result.stdout + result.stderr
    assert result.stdout.endswith("7\n440\n4755\n"), result.stdout + result.stderr
    assert not result.denials


def install(site, serve, tmp_path, packages):
    """Returns a script that installs them, and the host to allow."""
    fill_mirror(site, tmp_path, *packages.split())
    mirror = f"localhost:{serve().port}"
    script = f"""set -e; export DEBIAN_FRONTEND=noninteractive
        rm -rf /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*proxy*
        echo 'deb [trusted=yes] http://{mirror}/ ./' > /etc/apt/sources.list
        apt-get update; apt-get install -y --no-install-recommends {packages}; dpkg --audit"""
    return script, mirror


@pytest.mark.slow
def test_debians_servers_install_and_run_unchanged(site, serve, tmp_path):
    script, mirror = install(site, serve, tmp_path, "postgresql nginx openssh-server sudo curl")
    with jail.Jail("task", image=images.debian(), root=True, allow_host=[mirror]) as j:

        def out(script, **more):
            done = j.run(["sh", "-ec", script], text=True, **more)
            assert done.exit_code == 0 and not done.denials, done.stdout + done.stderr
            return done.stdout

        out(script)
        out("for name in postgresql nginx ssh; do service $name start; done")
        assert out("psql -Atc 'select current_user'", user="postgres") == "postgres\n"
        assert "nginx" in out("curl -sf http://localhost/")
        out("useradd -m al; echo 'al ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/al")
        keys = "ssh-keygen -qN '' -f ~/.ssh/id_rsa; cp ~/.ssh/id_rsa.pub ~/.ssh/authorized_keys"
        login = "ssh -qtto StrictHostKeyChecking=no localhost 'id -un; sudo id -un'"
        assert out(f"mkdir ~/.ssh; {keys}; {login}", user="al").split() == ["al", "root"]


@pytest.mark.slow
def test_apt_works_without_subordinate_ids(site, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(
        subordinate, "find", lambda _: subordinate.Lack("there are none", "add some")
    )
    script, mirror = install(site, serve, tmp_path, "cron sudo openssh-client man-db fontconfig")
    result = sh(
        f"{script}; su -c 'id -un'", "task", image=images.debian(), root=True, allow_host=[mirror]
    )
    assert result.enforced["users"] == "one" and "left to root" in result.stdout + result.stderr
    assert result.stdout.endswith("root\n"), result.stdout[-2000:] + result.stderr
    quiet = f"({script}) > /dev/null 2>&1"
    result = sh(quiet, "task", image=images.debian(), root=True, allow_host=[mirror], check=True)
    assert any(warning.startswith("apt gave root") for warning in result.warnings)


def test_without_subordinate_ids_apts_chown_hides_no_other_error(monkeypatch):
    monkeypatch.setattr(subordinate, "find", lambda _: subordinate.Lack("there are none", "add"))
    image = images.imported(
        lambda r: (images.tiny_tree(r) / "etc/apt/apt.conf.d").mkdir(parents=True), "apt"
    )
    with jail.Jail("task", image=image, root=True) as j:
        left = j.run([settings.SCRIPTS[0], "5", "/root"], text=True)
        assert left.exit_code == 0 and "left to root" in left.stderr
        for words in (["5", "/root", "/absent"], ["absent", "/root"]):
            failed = j.run([settings.SCRIPTS[0], *words], text=True)
            assert failed.exit_code and "absent" in failed.stderr
        assert j.run([settings.SCRIPTS[0], "0", "/root"]).stderr == b""
        assert not j.run(["true"]).warnings
        assert "apt gave root" in j.run(["touch", settings.DPKG_HAS_RUN]).warnings[0]
        j.write_file("/new", "")
        assert j.snapshot("after").lost_owners
    for profile in ("task", "dev"):
        once = sh(f"touch {settings.DPKG_HAS_RUN}", profile, image=image, root=True)
        assert "apt gave root" in once.warnings[0]


@pytest.mark.parametrize(
    ("theirs", "place"),
    [
        (None, "ssh_config.d/00-jail.conf"),
        ("Include /etc/ssh/ssh_config.d/*.conf\n", "ssh_config.d/00-jail.conf"),
        ("Host *\n", "ssh_config"),
    ],
)
def test_ssh_settings_take_no_name_that_a_package_would_install(home, ssh_key, theirs, place):
    (home / ".ssh").mkdir(exist_ok=True)
    (home / ".ssh/config").write_text("Host example.com\n  User marked\n")

    def fill(root):
        (images.tiny_tree(root) / "etc/ssh").mkdir()
        if theirs:
            (root / "etc/ssh/ssh_config").write_text(theirs)

    options = {
        "image": images.imported(fill, "ssh"),
        "allow_host": ["example.com:22"],
        "ssh_agent": True,
    }
    assert sh("grep -rl /etc/ssh/jail/ /etc/ssh", "task", **options).stdout == f"/etc/ssh/{place}\n"


def listing(image):
    with rights.as_root() as root:
        found = root.run("find", *image.layers, "-printf", "%p %i %s %T@ %C@\\n")
    assert found.returncode == 0 and found.stdout
    return found.stdout


@pytest.mark.slow
def test_from_a_registry_to_sixteen_forks(site, serve, tmp_path):
    fill_mirror(site, tmp_path, "cron", "jq", "sudo")
    mirror = f"localhost:{serve().port}"
    with images.registry(tmp_path / "registry") as registry:
        images.push(images.debian_tarball(), f"{registry}/debian:12")
        debian = jail.import_image(f"docker://{registry}/debian:12", "debian")
    imported = listing(debian)
    install = f"""export DEBIAN_FRONTEND=noninteractive
        rm -rf /etc/apt/sources.list.d/* /etc/apt/apt.conf.d/*proxy*
        echo 'deb [trusted=yes] http://{mirror}/ ./' > /etc/apt/sources.list
        apt-get update; apt-get install -y --no-install-recommends cron jq sudo"""
    with contextlib.ExitStack() as stack:
        parent = stack.enter_context(
            jail.Jail("task", image="debian", root=True, allow_host=[mirror], disk="1G")
        )
        parent.run(["sh", "-ec", install], check=True)
        snapshot = parent.snapshot("with-tools")
        stored = listing(snapshot)
        forks = [stack.enter_context(parent.fork()) for _ in range(16)]
        for n, fork in enumerate(forks):
            change = f"touch /usr/mine-{n}; echo {n} >> /usr/share/both; rm /usr/sbin/cron"
            fork.run(["sh", "-ec", change], check=True)
        for n, fork in enumerate(forks):
            look = "ls /usr/mine-*; sudo jq . /usr/share/both; getent group crontab | cut -d: -f1"
            seen = fork.run(["sh", "-ec", look], text=True, check=True)
            assert seen.stdout == f"/usr/mine-{n}\n{n}\ncrontab\n"
            assert fork.profile.image == snapshot.digest
    assert (
        sh("ls /usr/sbin/cron /usr/mine-*", "task", image="with-tools").stdout == "/usr/sbin/cron\n"
    )
    assert sh("command -v jq", "task", image="debian").exit_code != 0
    assert listing(debian) == imported
    assert listing(snapshot) == stored
