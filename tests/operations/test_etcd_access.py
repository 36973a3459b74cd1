"""An etcd that demands passwords, certificates, or both."""

import contextlib
import logging
import shutil
import ssl
import subprocess
import sys
import urllib.error

import numpy as np
import pytest

import ctrlplane
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from ctrlplane._server.store import etcd_cluster
from ctrlplane._server.store.interface import StoreError
from meshrdma._testing import Hooks
from tests.support.etcd import QUICK, Etcd, encode
from tests.support.mesh import Mesh
from tests.support.needs import require
from tests.support.waiting import DEADLINE, eventually

_PASSWORD = 's3cret:"é'
_FLAGS = (*QUICK, "--bcrypt-cost=4")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, caplog):
    for name in ("USER", "PASSWORD", "CACERT", "CERT", "KEY"):
        monkeypatch.delenv(f"ETCDCTL_{name}", raising=False)
    caplog.set_level(logging.DEBUG)
    yield
    assert not [each for each in caplog.get_records("call") if "s3cret" in each.getMessage()]


def _turn_auth_on(etcd):
    """Add the user `mesh`, whose role covers only `meshrdma/`."""
    keys = {"permType": "READWRITE", "key": encode("meshrdma/"), "range_end": encode("meshrdma0")}
    for name in ("root", "mesh"):
        etcd.post(0, "/v3/auth/user/add", {"name": name, "password": _PASSWORD})
        etcd.post(0, "/v3/auth/role/add", {"name": name})
        etcd.post(0, "/v3/auth/user/grant", {"user": name, "role": name})
    etcd.post(0, "/v3/auth/role/grant", {"name": "mesh", "perm": keys})
    etcd.post(0, "/v3/auth/enable", {})


def _log_in(etcd, name):
    etcd.token = None
    login = {"name": name, "password": _PASSWORD}
    etcd.token = etcd.post(0, "/v3/auth/authenticate", login)["token"]


@contextlib.contextmanager
def _working(store):
    """Yield an agent, and a check that its edits and commands pass between two replicas."""
    with (
        ServerThread(Settings(store=store)) as one,
        ServerThread(Settings(store=store)) as other,
        Mesh(one.url) as mesh,
        ctrlplane.Client(other.url, mesh.scope) as client,
    ):
        agent = mesh.agent("a")
        agent.on_command("echo", lambda command: command.args)

        def check(name):
            agent.register_tensor(name, np.zeros(1))
            eventually(lambda: name in (client.get_resource("a") or {}).get("regions", ()))
            assert client.submit("echo", name, retries=1).result(DEADLINE) == name

        check("first")
        yield agent, check


def test_a_password_outlasts_its_tokens(monkeypatch):
    monkeypatch.setenv("ETCDCTL_USER", "mesh")
    monkeypatch.setenv("ETCDCTL_PASSWORD", _PASSWORD)
    with Etcd(1, *_FLAGS) as etcd, _working(f"etcd://{etcd.clients[0]}") as (agent, check):
        _turn_auth_on(etcd)
        check("with auth")
        backup = etcd.back_up()
        etcd.restart()
        check("after a restart")
        _log_in(etcd, "root")
        etcd.post(0, "/v3/auth/user/changepw", {"name": "mesh", "password": _PASSWORD})
        check("after its tokens were revoked")
        assert Hooks(agent).rejoins() == 0
        for _ in range(500):  # Tokens now name positions far past the end of the backup's log.
            etcd.put("other")
        etcd.post(0, "/v3/auth/user/changepw", {"name": "mesh", "password": _PASSWORD})
        check("with a late token")
        etcd.restart(data=backup)
        check("after a restore")
        etcd.restart(data=None)
        check("without auth")


def test_a_token_that_expires_is_replaced(monkeypatch, certificates):
    monkeypatch.setenv("ETCDCTL_USER", f"mesh:{_PASSWORD}")
    tokens = f"--auth-token=jwt,priv-key={certificates}/etcd.key,sign-method=ES256,ttl=1s"

    def has_expired():
        try:
            etcd.put("other")
        except urllib.error.HTTPError as error:
            with error:
                return b"invalid auth token" in error.read()

    with Etcd(1, *_FLAGS, tokens) as etcd:
        _turn_auth_on(etcd)
        with _working(f"etcd://{etcd.clients[0]}") as (agent, check):
            _log_in(etcd, "root")
            eventually(has_expired, "the end of a token that is newer than the replicas'")
            check("later")
            assert Hooks(agent).rejoins() == 0


def test_each_mistake_with_a_password_is_named(monkeypatch):
    with Etcd(1, *_FLAGS) as etcd:
        _turn_auth_on(etcd)
        for user, root, message in [
            ("", "", "auth on; set ETCDCTL_USER"),
            ("mesh:s3cret-but-wrong", "", "refused the user or password"),
            (f"mesh:{_PASSWORD}", "/elsewhere", "readwrite on the store's prefix"),
        ]:
            monkeypatch.setenv("ETCDCTL_USER", user)
            flags = ["--port=0", f"--store=etcd://{etcd.clients[0]}{root}"]
            ended = subprocess.run(
                [sys.executable, "-m", "ctrlplane", "serve", *flags],
                capture_output=True,
                text=True,
                timeout=DEADLINE,
            )
            assert ended.returncode == 1
            assert message in ended.stderr
            assert "s3cret" not in ended.stdout + ended.stderr


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with two authorities, and certificates from the first for etcd and two clients."""
    require(shutil.which("openssl"), "openssl", "apt-get install openssl")
    folder = tmp_path_factory.mktemp("certificates")
    authority = "-addext keyUsage=keyCertSign"
    signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE"
    for name, options in {
        "ca": f"-subj /CN=ca {authority}",
        "other-ca": f"-subj /CN=other {authority}",
        "etcd": f"-subj /O=etcd {signed} -addext subjectAltName=IP:127.0.0.1",
        "named": f"-subj /CN=mesh {signed}",
        "nameless": f"-subj /O=mesh {signed}",
    }.items():
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 "
            f"-keyout {name}.key -out {name}.pem {options}"
        )
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture
def secure_etcd(certificates):
    tls = ssl.create_default_context(cafile=certificates / "ca.pem")
    tls.load_cert_chain(certificates / "nameless.pem", certificates / "nameless.key")
    files = {"cert-file": "etcd.pem", "key-file": "etcd.key", "trusted-ca-file": "ca.pem"}
    flags = [f"--{flag}={certificates / name}" for flag, name in files.items()]
    with Etcd(1, *_FLAGS, *flags, "--client-cert-auth", tls=tls) as etcd:
        yield etcd


@pytest.fixture
def present(monkeypatch, certificates):
    """Sets the authority that a replica trusts, and its own certificate."""

    def present(authority, client):
        monkeypatch.setenv("ETCDCTL_CACERT", f"{certificates}/{authority}.pem")
        monkeypatch.setenv("ETCDCTL_CERT", f"{certificates}/{client}.pem" if client else "")
        monkeypatch.setenv("ETCDCTL_KEY", f"{certificates}/{client}.key")

    return present


def test_tls_with_a_private_authority_and_a_client_certificate(secure_etcd, present, monkeypatch):
    present("ca", "named")
    with _working(secure_etcd.url()) as (_, check):
        secure_etcd.restart()
        check("after a restart")
    monkeypatch.setattr(etcd_cluster, "_TIMEOUT_SECONDS", 0)
    for authority, client, message in [
        ("other-ca", "named", "certificate verify failed"),
        ("ca", None, "ETCDCTL_CACERT, _CERT"),
        ("ca", "other-ca", "ETCDCTL_CACERT, _CERT"),
    ]:
        present(authority, client)
        with pytest.raises(StoreError, match=message):
            ServerThread(Settings(store=secure_etcd.url()))


def test_tls_with_a_password(secure_etcd, present, monkeypatch):
    monkeypatch.setenv("ETCDCTL_USER", f"mesh:{_PASSWORD}")
    _turn_auth_on(secure_etcd)
    store = f"etcds://{secure_etcd.clients[0]}"
    present("ca", "named")
    with pytest.raises(StoreError, match="common name"):
        ServerThread(Settings(store=store))
    present("ca", "nameless")
    with _working(store) as (_, check):
        check("second")
