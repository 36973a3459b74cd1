"""The status page in headless Chromium. MESHRDMA_SCREENSHOTS=FOLDER saves pictures there."""

import itertools
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import ctrlplane
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from tests.fleet import simulated
from tests.support.mesh import Mesh
from tests.support.needs import require
from tests.support.waiting import DEADLINE

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "Chromium", "apt-get install chromium")
    expect.set_options(timeout=DEADLINE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"],
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser, request):
    page = browser.new_page(viewport={"width": 1400, "height": 1000})
    faults, hosts = [], set()
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("request", lambda sent: hosts.add(sent.url.split("/")[2]))
    yield page
    if folder := os.environ.get("MESHRDMA_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{request.node.name}.png")
    page.close()
    assert not faults
    assert len(hosts) == 1


def test_it_follows_a_fleet_and_shows_names_as_text(page):
    with ctrlplane.embedded() as ctrl, Mesh(ctrl.url) as mesh:
        odd = mesh.agent(MARKUP, labels={MARKUP: MARKUP})
        odd.register_tensor(MARKUP, np.zeros((2, 512), np.float16))
        odd.set_status({"note": MARKUP})
        page.goto(ctrl.url)
        expect(page.locator("#summary")).to_contain_text("1 agent ·")
        for alias, transport in [("near", "local"), ("far", "tcp"), ("farther", "tcp")]:
            mesh.agent(alias, transports=[transport])
        with ctrlplane.Client(ctrl.url, mesh.scope) as client:
            client.apply_topology({"links": [{"kind": "full-mesh"}]})
        expect(page.locator("#summary")).to_contain_text("4 of 6 links up")
        for kind, count in [("local", 1), ("tcp", 3), ("down", 2)]:
            expect(page.locator(f"#graph path.{kind}")).to_have_count(count)
        expect(page.locator("#down-links")).to_contain_text("no transport works")

        page.locator("#agents").get_by_role("button", name=MARKUP).click()
        for text in (MARKUP, "float16", "2 \u00d7 512", "2 KiB", "Loopback"):
            expect(page.locator("#detail")).to_contain_text(text)
        assert not page.locator("img").count()
        page.locator("#agents").get_by_role("button", name=MARKUP).click()
        expect(page.locator("#detail")).to_be_hidden()
        ctrl.close()
        expect(page.locator("#error")).to_contain_text("out of date")


def test_with_a_token_it_shows_nothing_until_it_is_given(page):
    with ctrlplane.embedded(token="sésame") as ctrl, Mesh(ctrl.url) as mesh:
        mesh.agent("hidden", token="sésame")
        page.goto(ctrl.url)
        expect(page.locator("#login")).to_be_visible()
        assert "hidden" not in page.inner_text("body")
        page.fill("#token", "sésame")
        page.keyboard.press("Enter")
        expect(page.locator("#agents")).to_contain_text("hidden")


def test_among_500_agents_the_broken_one_stands_out_and_no_labels_collide(page):
    with ServerThread(Settings(lease=600)) as server, ctrlplane.Client(server.url) as client:
        simulated.full_mesh(client, 500, cut_off="decode-137")
        page.goto(server.url)
        expect(page.locator("#summary")).to_contain_text("500 agents · 124,251 of 124,750 links up")
        expect(page.locator("#graph text.broken")).to_have_text(["decode-137"])
        expect(page.locator("#graph circle")).to_have_count(500)
        anchors = page.locator("#graph text").evaluate_all(
            "texts => texts.map(e => e.getCTM()).map(m => [m.e, m.f])"
        )
        assert len(anchors) > 50
        assert (
            min(np.hypot(a - c, b - d) for (a, b), (c, d) in itertools.combinations(anchors, 2))
            > 12
        )
        page.fill("#filter", "rack=17")
        expect(page.locator("#agents button")).to_have_count(8)
        page.fill("#filter", "")
