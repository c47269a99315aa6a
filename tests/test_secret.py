import os
import stat
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stagewire.errors import AuthenticationError
from stagewire.secret import load_secret


@pytest.fixture(autouse=True)
def fresh_user(tmp_path, monkeypatch):
    for name in "STAGEWIRE_SECRET", "STAGEWIRE_SECRET_FILE", "XDG_CONFIG_HOME":
        monkeypatch.delenv(name, raising=False)
    for folder in "home", "tmp", "cwd":
        (tmp_path / folder).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    monkeypatch.chdir(tmp_path / "cwd")


@pytest.fixture
def own_file(tmp_path):
    return tmp_path / "home/.config/stagewire/secret"


@pytest.fixture
def named_file(tmp_path, monkeypatch):
    monkeypatch.setenv("STAGEWIRE_SECRET_FILE", str(tmp_path / "named"))
    return tmp_path / "named"


@pytest.fixture
def fallback(tmp_path):
    """Makes the home unwritable, even for root, and gives the folder that is used instead."""
    (tmp_path / "home/.config").touch()
    return tmp_path / "tmp" / f"stagewire-{os.getuid()}"


def test_the_variable_comes_before_the_file_unless_it_is_blank(named_file, own_file, monkeypatch):
    named_file.write_text("from the file")
    monkeypatch.setenv("STAGEWIRE_SECRET", "from the variable\n")
    assert load_secret() == b"from the variable"
    monkeypatch.setenv("STAGEWIRE_SECRET", " ")
    assert load_secret() == b"from the file"
    assert not own_file.exists()


@pytest.mark.parametrize("text", [b"%s", b"%s\n", b"%s\r\n", b"\xef\xbb\xbf%s\r\n", b" %s\n\n"])
@pytest.mark.parametrize("secret", [b"abc", "sésame".encode(), b"\xff\xfe"])
def test_how_an_editor_saved_the_file_does_not_matter(named_file, text, secret):
    named_file.write_bytes(text % secret)
    assert load_secret() == secret


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(None, "No such file"), ("\n", "1 to 65536"), ("x" * 65537, "1 to")],
    ids=["missing", "blank", "long"],
)
def test_an_unusable_file_is_an_error_not_a_new_secret(named_file, text, complaint):
    if text is not None:
        named_file.write_text(text)
    with pytest.raises(AuthenticationError, match=f"{named_file}.*{complaint}"):
        load_secret()


def test_first_use_makes_a_private_file(own_file):
    umask = os.umask(0)
    try:
        secret = load_secret()
    finally:
        os.umask(umask)
    assert len(secret) == 64
    assert load_secret() == secret == own_file.read_bytes().strip()
    assert stat.S_IMODE(own_file.stat().st_mode) == 0o600
    assert stat.S_IMODE(own_file.parent.stat().st_mode) == 0o700


def test_many_first_users_agree(own_file, monkeypatch):
    together, link = threading.Barrier(16, timeout=30), os.link
    monkeypatch.setattr(os, "link", lambda *paths: (together.wait(), link(*paths)))
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(lambda _: load_secret(), range(16)))) == 1
    assert list(own_file.parent.iterdir()) == [own_file]


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_an_own_file_that_others_can_reach_is_refused(own_file, mode):
    secret = load_secret()
    own_file.chmod(mode)
    with pytest.raises(AuthenticationError, match="mode 0600") as caught:
        load_secret()
    assert secret.decode() not in str(caught.value)


def test_xdg_config_home_counts_only_if_absolute(tmp_path, own_file, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert load_secret() == (tmp_path / "config/stagewire/secret").read_bytes().strip()
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative")
    assert load_secret() == own_file.read_bytes().strip()


def test_an_unwritable_home_falls_back_to_the_temporary_folder(fallback):
    assert load_secret() == load_secret() == (fallback / "secret").read_bytes().strip()


def test_a_user_without_a_home_leaves_nothing_in_the_working_folder(fallback, monkeypatch):
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert load_secret() == (fallback / "secret").read_bytes().strip()
    assert not os.listdir()


@pytest.mark.parametrize("trap", ["writable", "link", "another's"])
def test_a_temporary_folder_that_others_control_is_refused(fallback, tmp_path, monkeypatch, trap):
    if trap == "link":
        fallback.symlink_to(tmp_path / "cwd")
    elif trap == "writable":
        fallback.mkdir()
        fallback.chmod(0o777)
    else:
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with pytest.raises(AuthenticationError, match="not yours alone"):
        load_secret()


def test_with_nowhere_to_write_the_error_gives_the_remedy(fallback):
    fallback.parent.rmdir()
    with pytest.raises(AuthenticationError, match="the same STAGEWIRE_SECRET"):
        load_secret()
