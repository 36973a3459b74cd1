"""curl, nginx and Chromium trust a control plane through `ctrlplane certificate`."""

import os
import shutil
import subprocess

import pytest
from playwright.sync_api import Error, expect, sync_playwright
from typer.testing import CliRunner

import ctrlplane
from ctrlplane._cli.main import app
from tests.operations.nginx import nginx
from tests.support.needs import require
from tests.support.waiting import DEADLINE

TOKEN = "the-administrators-token"
NAME = "ctrl.test"
# The server signs for each of these, as any holder of the administrator's token could.
OTHERS = ("bank.test", f"below.{NAME}", "127.0.0.1")


@pytest.fixture(scope="module")
def port():
    with ctrlplane.embedded(token=TOKEN) as ctrl:
        yield int(ctrl.url.rpartition(":")[2])


@pytest.fixture
def certificate(tmp_path):
    def write(*hosts, token=TOKEN):
        result = CliRunner().invoke(app, ["certificate", *hosts], env={"MESHRDMA_TOKEN": token})
        assert result.exit_code == 0, result.output
        assert "PRIVATE" not in result.stdout
        (path := tmp_path / "ctrlplane.pem").write_text(result.stdout)
        return path

    return write


def read_only():
    return ctrlplane.scoped_token("team", read_only=True, token=TOKEN)


def curl(path, host, port):
    """Return the exit status, which is 60 if the certificate is refused."""
    require(shutil.which("curl"), "curl", "apt-get install curl")
    command = ["curl", "-sSf", "--noproxy", "*", "--connect-to", "::127.0.0.1:", "--cacert", path]
    command += ["-H", f"Authorization: Bearer {TOKEN}", f"https://{host}:{port}/metrics"]
    return subprocess.run(command, stdout=subprocess.DEVNULL, timeout=DEADLINE).returncode


def test_curl_trusts_it_only_for_the_hosts_that_were_named(certificate, port):
    path = certificate(NAME)
    assert [curl(path, host, port) for host in (NAME, *OTHERS)] == [0, 60, 60, 60]
    path = certificate("127.0.0.1", token=read_only())
    assert [curl(path, host, port) for host in (NAME, *OTHERS)] == [60, 60, 60, 0]
    assert curl(certificate(NAME, token="another"), NAME, port) == 60


@pytest.mark.parametrize(
    ("host", "token", "message"),
    [("https://ctrl.test:3000", TOKEN, "leave out any scheme"), (NAME, "", "MESHRDMA_TOKEN")],
)
def test_bad_input_is_explained(host, token, message):
    result = CliRunner().invoke(app, ["certificate", host], env={"MESHRDMA_TOKEN": token})
    assert result.exit_code == 1
    assert message in result.output


def test_nginx_checks_its_upstream(certificate, port):
    settings = (
        f"proxy_ssl_trusted_certificate {certificate(NAME)}; proxy_ssl_verify on;"
        f"proxy_ssl_name {NAME}; proxy_ssl_server_name on; proxy_ssl_protocols TLSv1.3;"
    )
    with (
        nginx(f"https://127.0.0.1:{port}", settings=settings) as url,
        ctrlplane.Client(url, token=TOKEN) as client,
    ):
        assert client.list_agents() == []


def test_chromium_trusts_it_only_for_the_hosts_that_were_named(certificate, port, tmp_path):
    require(shutil.which("chromium"), "Chromium", "apt-get install chromium")
    require(shutil.which("certutil"), "certutil", "apt-get install libnss3-tools")
    (database := tmp_path / ".pki" / "nssdb").mkdir(parents=True)
    certutil = ["certutil", "-d", f"sql:{database}"]
    subprocess.run([*certutil, "-N", "--empty-password"], check=True)
    path = certificate(NAME, token=read_only())
    subprocess.run([*certutil, "-A", "-t", "C,,", "-n", "ctrlplane", "-i", path], check=True)
    rules = "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[rules, "--no-proxy-server"],
            env=os.environ | {"HOME": str(tmp_path)},
        )
        page = browser.new_page()
        page.goto(f"https://{NAME}:{port}/")
        expect(page.locator("input[type=password]")).to_be_visible(timeout=DEADLINE * 1000)
        for host in OTHERS:
            with pytest.raises(Error, match="ERR_CERT"):
                browser.new_page().goto(f"https://{host}:{port}/")
        browser.close()
