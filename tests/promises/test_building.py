"""`jail images build`: what it builds, and all that a Dockerfile cannot reach."""

import json
import os
import socket
import subprocess
import tarfile

import images
import pytest
from support import JAIL, eventually, holding, marker, need, sh, sleeping

import jail
from jail import places
from jail.features.images.building import api, buildah, limits, sandbox
from jail.features.images.storage import changes, layers, rights
from jail.policy import options

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def base():
    if os.getuid() == 0:
        pytest.skip("root cannot build")
    if "TEST_GUEST" in os.environ:
        pytest.skip("the guests have no buildah")
    images.program("buildah"), images.program("crun")
    need(rights.tools().id_maps, "subordinate ids")
    return images.tiny()


def build(text, name="built", **more):
    """Builds the workspace, and returns what the build wrote."""
    with open("Dockerfile", "w") as file:
        file.write(text)
    jail.build_image(".", name, on_output=(lines := []).append, **more)
    return "\n".join(lines)


def failure(text, **more):
    with open("Dockerfile", "w") as file:
        file.write(text)
    with pytest.raises(jail.JailError) as caught:
        jail.build_image(".", "failed", **more)
    assert "failed" not in [image.name for image in jail.images()]
    assert not os.listdir(f"{places.state_dir()}/images/work")
    return str(caught.value)


def inside(script, image="built"):
    return sh(script, "task", image=image, root=True, check=True).stdout


def named(name):
    return next(image for image in jail.images() if image.name == name)


def test_an_image_keeps_owners_modes_and_settings_and_shares_its_base(ws, cli):
    (ws / "private").write_text("left out")
    (ws / ".dockerignore").write_text("private\n")
    (ws / "Dockerfile").write_bytes(
        b"\xef\xbb\xbf# A comment\r\nFROM tiny\r\nARG WORD\r\nCOPY --chown=5:6 . /app\r\n"
        b"RUN printf '\\033]0;%s\\n' $WORD | tee /word; chmod 4711 /word; rm /etc/os-release\r\n"
        b'WORKDIR /app\r\nUSER 5\r\nENTRYPOINT ["echo"]\r\nCMD ["hi"]\r\n'
    )
    done = cli("images", "build", ".", "--name", "built", "--build-arg", "WORD=a=b,c")
    assert done.stdout.startswith("built: built ("), done.stderr
    assert "\\x1b]0;a=b,c\n" in done.stderr and "\x1b" not in done.stderr
    built, tiny = named("built"), named("tiny")
    assert (built.user, built.entrypoint, built.command) == ("5", ("echo",), ("hi",))
    assert built.layers[-len(tiny.layers) :] == tiny.layers
    assert not any(os.path.exists(f"{each}/usr/bin/busybox") for each in built.layers[:-1])
    script = "pwd; ls; stat -c %u:%g README.md; stat -c %a /word; test ! -e /etc/os-release"
    assert inside(script).split() == ["/app", "Dockerfile", "README.md", "5:6", "4711"]


def test_a_step_keeps_what_it_writes_below_a_volume():
    build(
        "FROM tiny\nVOLUME /v /v/inner /cache\nRUN echo 1 > /v/a; echo 2 > /v/inner/b; chown 5 /v\n"
        "RUN --mount=type=cache,target=/c --mount=type=bind,target=/b "
        "cat /v/a /b/README.md > /v/c; touch /c/left-out\n"
    )
    said = inside("cat /v/a /v/inner/b /v/c; stat -c %u /v; find / -xdev -name left-out")
    assert said == "1\n2\n1\nTODO: write\n5\n"


ACCESS, DEFAULT = "/allow system.posix_acl_access", "/allow system.posix_acl_default"


@pytest.fixture
def allow(ws):
    """The program that ACCESS and DEFAULT run."""
    source = """#include <sys/xattr.h>
        int main(int n, char **v) { /* Reading for user 7, beside the owner's rights. */
        int acl[] = {2, 0x70001, -1, 0x50002, 7, 4, -1, 0x50010, -1, 0x20, -1};
        return setxattr(v[2], v[1], acl, sizeof acl, 0); }"""
    compiler = [images.program("musl-gcc"), "-static", "-xc", "-", "-o", ws / "allow"]
    subprocess.run(compiler, input=source, text=True, check=True)


WITH_ACLS = (
    "FROM tiny AS first\nCOPY allow /\nRUN echo al:x:7:7::/:/bin/sh >> /etc/passwd\n"
    f"RUN mkdir -p /d/plain; echo old > /d/old; {ACCESS} /d && {ACCESS} /d/old && {DEFAULT} /d\n"
)


def acls(path):
    return layers.ACLS.intersection(os.listxattr(path) if os.path.exists(path) else ())


def test_acls_last_through_steps_stages_and_bases(allow):
    build(
        f"{WITH_ACLS}RUN umask 77; echo new > /d/new; su al -c 'cat /d/old'\n"
        "FROM first\nCOPY --from=first /d/old /copy\nCOPY README.md /d/plain/\n"
        "RUN echo shut > /d/shut; chmod 600 /d/shut\n",
        "first",
    )
    build("FROM first\nCOPY README.md /d/plain/more\nRUN umask 77; echo last > /d/last\n")
    assert not [name for top in named("built").layers for name in acls(f"{top}/d/plain")]
    script = "stat -c %a /d/new; su al -c 'cat /d/old /d/new /copy /d/last /d/shut' || :"
    assert inside(script).split() == ["640", "old", "new", "old", "last"]
    stored = set(os.listxattr(f"{named('built').layers[0]}/d"))
    assert stored >= layers.ACLS and not [name for name in stored if "jail" in name]


@slow
def test_an_acl_that_a_build_would_lose_fails_it(allow, ws):
    build(WITH_ACLS, "first")
    for steps, problem in {
        f"RUN mkfifo /pipe; {ACCESS} /pipe": "cannot keep an ACL on the special file /pipe",
        f"RUN {DEFAULT} /": "cannot keep an ACL on /\n",
        "COPY README.md /d/": "/d/README.md would lack the ACL",
        "WORKDIR /d/new/work\nUSER al": "cannot build failed: /d/new",
        "COPY README.md /d/new/\nRUN true\nFROM tiny\nCOPY --from=0 /d /d": "failed: /d/new would",
    }.items():
        assert problem in failure(f"FROM first\n{steps}\n") + "\n"
    assert "would lack the ACL" in failure(f"{WITH_ACLS}ADD README.md /d/old\n")
    (ws / "README.md").chmod(0o640)
    build(
        "FROM first\nCOPY README.md /\nRUN mkdir /d/work; cp /README.md /d/work\nWORKDIR /d/work\n"
    )
    assert inside("su al -c 'cat /d/work/README.md'") == (ws / "README.md").read_text()


def test_shell_form_takes_the_shell_that_is_set_at_that_line():
    shell, other = 'SHELL ["/bin/ash", "-ec"]', 'SHELL ["/bin/env", "sh", "-c"]'
    build(f'FROM tiny\nCMD early\n{shell}\nENTRYPOINT [ -e  /x ] && echo "$A"\n', "first")
    assert named("first").entrypoint == ("/bin/ash", "-ec", '[ -e  /x ] && echo "$A"')
    assert named("first").command[:2] in ((), ("/bin/sh", "-c"))
    build('FROM first\nENTRYPOINT ["/bin/sh", "-c", "as it is"]\ncmd late\n')
    assert named("built").entrypoint == ("/bin/sh", "-c", "as it is")
    assert named("built").command == ("/bin/ash", "-ec", "late")
    assert "between two SHELL" in failure(f"FROM first\nCMD late\n{other}\n")


DOCKERS_OWN = (
    'SHELL ["/bin/env", "BY=shell", "sh", "-c"]\nONBUILD RUN echo $BY > /triggered\n'
    "HEALTHCHECK --interval=2s --retries=5 CMD true\n"
)
CHECK = jail.Healthcheck(("CMD-SHELL", "true"), interval=2, retries=5)


def test_a_base_keeps_its_shell_triggers_and_healthcheck(cli):
    build(f"FROM tiny\n{DOCKERS_OWN}", "first")
    cli("images", "export", "first", "out.tar")
    assert named("first").healthcheck == jail.import_image("out.tar", "again").healthcheck == CHECK
    build("FROM again\nRUN echo $BY > /ran\n")
    assert inside("cat /triggered /ran") == "shell\nshell\n"
    assert (named("built").healthcheck, named("built").on_build) == (CHECK, ())


@slow
def test_so_does_one_in_dockers_format_from_a_registry(cli, tmp_path):
    build(f"FROM tiny\n{DOCKERS_OWN}", "first")
    cli("images", "export", "first", tmp_path / "out")
    with images.registry(tmp_path / "registry") as host:
        words = ["--dest-tls-verify=false", "--format=v2s2", f"oci:{tmp_path}/out"]
        subprocess.run(["skopeo", "copy", "-q", *words, f"docker://{host}/base:1"], check=True)
        build(f"FROM {host}/base:1\nRUN echo $BY > /ran\n", allow_host=[host])
        imported = jail.import_image(f"docker://{host}/base:1", "imported")
    assert inside("cat /triggered /ran") == "shell\nshell\n"
    assert named("built").healthcheck == imported.healthcheck == CHECK


@slow
def test_stages_arguments_and_other_images():
    build("FROM scratch\nCOPY README.md /note\n", "team/data:latest")
    said = build(
        "ARG BASE=absent\nFROM $BASE AS first\nRUN echo ran$((1+1)) | tee /made\n"
        "FROM absent AS unused\n"
        "FROM tiny:latest AS second\nCOPY --from=first /made /\nCOPY --from=team/data /note /\n"
        'SHELL ["/bin/env", "BY=shell", "sh", "-c"]\n'
        "RUN --mount=type=bind,from=team/data,target=/m echo $BY | cat /m/note - > /both\n"
        "FROM second\nRUN false\n",
        build_args={"BASE": "tiny"},
        target="second",
    )
    assert said.count("ran2") == 1
    assert inside("cat /made /note /both") == "ran2\nTODO: write\nTODO: write\nshell\n"
    assert named("built").layers[-1] == named("tiny").layers[-1]
    text = 'ARG A=data\nFROM "team/$A"\nFROM ${A}\nCOPY --from=0 /note /\n'
    assert "no image data" in failure(text)


@slow
def test_an_image_is_the_base_of_the_next_even_under_its_own_name():
    build("FROM tiny\nRUN touch /one; chown 7:8 /one; rm /etc/os-release\nENV A=1\nUSER 7\n")
    first = named("built")
    assert "uid=7" in build("FROM built\nRUN id\nUSER 0\nRUN touch /two\n")
    assert named("built").layers[-len(first.layers) :] == first.layers
    assert inside("echo $A; stat -c %u /one /two; ls /etc/os* || :").split() == ["1", "7", "0"]
    build("FROM tiny\nCMD true\n", "settings")
    assert named("settings").layers == named("tiny").layers


@slow
def test_a_stage_may_have_the_name_of_its_base():
    build("FROM tiny AS tiny\nRUN touch /one\nFROM tiny\nCOPY --from=tiny /one /two\n")
    assert inside("ls /one /two") == "/one\n/two\n"


@slow
def test_a_dockerfile_elsewhere(ws, tmp_path):
    (tmp_path / "Other").write_text("FROM tiny\nCOPY . /app\n")
    (tmp_path / "Other.dockerignore").write_text("README.md\n")
    (ws / "kept").touch()
    jail.build_image(ws, "built", file=tmp_path / "Other")
    assert inside("ls /app") == "kept\n"


def test_bad_arguments(ws, home, cli):
    for context, more, said in [
        ("absent", {}, "not a directory"),
        (".", {}, "has no Dockerfile"),
        (".", {"file": "absent"}, "absent does not exist"),
        (".", {"build_args": {"A": 1}}, "must be a string"),
        (".", {"allow_host": "example.com"}, "allow_host"),
        (home, {}, "refusing to build from"),
    ]:
        with pytest.raises(jail.ProfileError, match=said):
            jail.build_image(context, "built", **more)
    (ws / "Dockerfile").write_text("FROM tiny\n")
    done = cli("images", "build", ".", "--name", "built", under=["setpriv", "--no-new-privs"])
    assert "a build needs real users" in done.stderr and done.returncode == 125


def test_root_is_refused(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(jail.SetupError, match="ordinary user"):
        patch.setattr(os, "getuid", lambda: 0)
        api._subordinate_ids()


def test_without_buildah(monkeypatch):
    found = buildah.programs.which
    monkeypatch.setattr(
        buildah.programs, "which", lambda d, n, p: iter(()) if n == "buildah" else found(d, n, p)
    )
    assert "apt-get install buildah" in failure("FROM tiny\n")


@slow
@pytest.mark.parametrize(
    "step", ["COPY <<EOF /file\ntext\nEOF", "RUN <<EOF\necho text > /file\nEOF"]
)
def test_a_here_document_works_or_names_the_version_that_it_needs(step):
    version = subprocess.check_output(["buildah", "--version"], text=True).split()[2]
    if tuple(map(int, version.split(".")[:2])) < (1, 33):
        assert "its version 1.33" in failure(f"FROM tiny\n{step}\n")
    else:
        build(f"FROM tiny\n{step}\n")
        assert inside("cat /file") == "text\n"


@slow
def test_a_failure_says_why():
    assert "the cause\n" in failure("FROM tiny\nRUN echo the cause; exit 3\n")
    said = failure("FROM example.com/absent:1\n")
    assert "jail images import docker://example.com/absent:1" in said and "--allow-host" in said


@slow
def test_a_dockerfile_reads_only_its_context(ws, secret, monkeypatch, tmp_path):
    monkeypatch.setenv("TOKEN", "canary-secret")
    (ws / "link").symlink_to(secret)
    (ws / "up").symlink_to(secret.parent)
    layout = images.layout(tmp_path / "layout", images.layer(images.entry("f", b"canary-secret")))
    for text in (
        f"FROM tiny\nCOPY {secret} /\n",
        "FROM tiny\nADD ../outside/secret /\n",
        "FROM tiny\nCOPY up/secret /\n",
        "FROM tiny\nRUN --mount=type=bind,source=up,target=/m cat /m/secret\n",
        f"FROM tiny\nRUN --mount=type=bind,source=../..{secret.parent},target=/m cat /m/secret\n",
        f"FROM oci:{layout}\n",
        "FROM tiny\nARG TOKEN\nRUN env | grep canary\n",
    ):
        assert "canary-secret" not in failure(text)
    (ws / "Dockerfile").unlink()
    (ws / "Dockerfile").symlink_to(secret)
    with pytest.raises(jail.JailError) as caught:
        jail.build_image(".", "built")
    assert "canary" not in str(caught.value).lower()


def test_buildah_itself_is_confined(ws, secret, listener):
    """A shell takes its place, with all of its rights, as if a Dockerfile had taken it over."""
    state, port = places.state_dir(), listener.getsockname()[1]
    script = f"""
    try() {{ sh -c "$2" > /dev/null 2>&1 && echo $1; }}
    try read 'cat /context/README.md'
    try write 'touch /tmp/file'
    try mount 'mount -t tmpfs none /tmp'
    try secret 'cat {secret} || cat /proc/1/root{secret} || ls {state}'
    try remount 'mount -o remount,bind,rw /context || mount -o remount,bind,rw /usr'
    try unmount 'umount -l /proc || umount -l /context'
    try change 'touch /context/new || touch /new || touch /etc/hosts'
    try namespace 'unshare --user true'
    try network 'echo 5 > /proc/sys/net/ipv4/ip_unprivileged_port_start'
    try port 'python3 -c "import socket; socket.create_connection((\\"127.0.0.1\\", {port}))"'
    try socket 'python3 -c "import socket; socket.socket(1).connect(\\"/context/socket\\")"'
    try python 'python3 -c "import socket; socket.socket(1)"'
    try family 'python3 -c "import socket; socket.socket(socket.AF_VSOCK)"'
    try few 'for n in 1 2 3; do sleep 9 & done'
    try many 'for n in $(seq 60); do sleep 9 & done'
    cd /proc/$$/fd && echo descriptors *
    """
    with (
        socket.create_server("socket", family=socket.AF_UNIX),
        changes.work_directory(state) as work,
        api._empty_image(state, work) as empty,
    ):
        grants = {"root": True, "image": empty.image.digest, "processes": 30}
        request = options.request("task", None, grants)
        bounds, lines = limits.Limits(request.profile, work), []
        os.mkdir(f"{work}/tmp")
        sandbox.Sandbox(request, rights.tools().id_maps.ids, bounds, lines.append).run(
            ["/bin/sh", "-c", script], writable={"/tmp": f"{work}/tmp"}, context=str(ws)
        )
    assert lines[:-1] == ["read", "write", "mount", "python", "few"]
    assert lines[-1] in ("descriptors 0 1 2", "descriptors 0 1 2 3")  # The last is the shell's.


def test_a_build_reaches_only_the_named_hosts(internet, home):
    allowed, other = internet.serve("site.test"), internet.serve("other.test")
    said = build(
        f"FROM tiny\nADD {allowed.url}/hello /added\n"
        f"RUN wget -O /got {allowed.url}/hello; env > /env; ! wget {other.url}/hello"
        f" && ! wget http://127.0.0.1:{other.port}/hello\n",
        allow_host=[allowed.host],
        build_args={"API_TOKEN": "canary-secret"},
    )
    assert not other.seen and "jail: other.test" in said
    assert inside("cat /added /got") == "hellohello" and "proxy" not in inside("cat /env").lower()
    assert [name for name, _ in named("built").env] == ["PATH"]
    added = [images.files(layer) for layer in named("built").layers[:-1]]
    assert {path for files in added for path in files if files[path]} == {"added", "got", "env"}
    log = "".join(path.read_text() for path in home.glob(".local/state/jail/**/*.jsonl"))
    records = [(each["outcome"], each["target"]) for each in map(json.loads, log.splitlines())]
    assert any(outcome == "refused" and "other.test" in target for outcome, target in records)
    assert any(target == allowed.host for _, target in records) and "canary" not in log


@slow
def test_without_a_gateway_the_proxy_serves(internet, monkeypatch):
    monkeypatch.setattr(sandbox.Network, "divert", lambda _: False)
    site = internet.serve()
    build(f"FROM tiny\nRUN wget -O /got {site.url}/hello\n", allow_host=[site.host])
    assert inside("cat /got") == "hello"
    assert [name for name, _ in named("built").env] == ["PATH"]


@slow
def test_a_base_comes_from_a_named_registry_unless_it_is_stored(tmp_path, serve):
    with tarfile.open(tmp_path / "root.tar", "w") as archive:
        (root := images.tiny_tree(tmp_path / "root")).joinpath("remote").touch()
        archive.add(root, ".")
    with images.registry(tmp_path / "registry") as host:
        images.push(tmp_path / "root.tar", reference := f"{host}/base:1")
        text = f"FROM {reference}\nRUN touch /new\n"
        assert "--allow-host" in failure(text)
        assert "--allow-host" in failure(text, allow_host=[serve().host])
        build(text, "one", allow_host=[host])
        build(text + "RUN touch /more\n", "two", allow_host=[host])
        assert inside("ls /remote", "one") and named("one").layers[-1] == named("two").layers[-1]
        assert os.path.exists(f"{named('two').layers[-1]}/remote")
        images.tiny(reference)
        build(text, allow_host=[host])
        assert "remote" not in inside("ls /")


@slow
@pytest.mark.parametrize(
    ("limit", "step"),
    [
        ({"timeout": "2s"}, "true"),
        ({"memory": "200M"}, "head -c 400000000 /dev/zero | tr '\\0' x | (a=$(cat); sleep 99)"),
        ({"disk": "30M"}, "for f in 1 2 3 4; do head -c 20000000 /dev/zero > /$f; done"),
    ],
)
def test_limits(limit, step):
    mark = marker()
    said = failure(f"FROM tiny\nRUN {step}; sleep {mark}\n", **limit)
    assert f"raise it with --{next(iter(limit))}" in said and not holding(mark)


@slow
def test_a_killed_build_leaves_only_rubbish(ws):
    mark, before = marker(), images.stored()
    (ws / "Dockerfile").write_text(f"FROM tiny\nUSER 9\nRUN setsid sleep {mark} & wait\n")
    with subprocess.Popen([*JAIL, "images", "build", "-q", ".", "--name", "built"]) as process:
        assert eventually(lambda: sleeping(mark))
        process.kill()
    assert eventually(lambda: not holding(mark))
    assert eventually(lambda: changes.collect(places.state_dir()) or images.stored() == before)


@slow
def test_on_debian(ws):
    images.debian()
    build(
        "FROM debian\nRUN useradd -m al && su al -c 'touch ~/own' && install -m4755 /bin/id /"
        "\nUSER al\nRUN test $(/id -u) = 0 && getent hosts $(hostname) && ! unshare --user true\n"
    )
    assert inside("stat -c %U /home/al/own; su al -c '/id -u'") == "al\n0\n"
    assert named("built").size < named("debian").size + 2**20
