"""The status page in headless Chromium. MESHRDMA_SCREENSHOTS=FOLDER saves pictures there."""

import itertools
import os
import re
import shutil
import signal

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import ctrlplane
from ctrlplane._schema.models import Changes, LinkReport, Load, Region, Report
from ctrlplane._server.embedded import ServerThread
from ctrlplane._server.settings import Settings
from meshrdma import weights
from tests.control.support import ServerProcess, record
from tests.fleet import simulated
from tests.fleet.simulated import CUT_OFF, HUB, PODS, SLOW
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


@pytest.fixture(scope="module")
def cluster():
    """The URL of a server that has `simulated.gpu_cluster`."""
    with ServerThread(Settings(lease=600)) as server, ctrlplane.Client(server.url) as client:
        simulated.gpu_cluster(client)
        yield server.url


def rows(page, section):
    return page.locator(f"{section} tbody tr")


def choose(page, alias):
    page.locator("#agents").get_by_role("button", name=alias, exact=True).click()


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


def test_it_says_what_each_link_encrypts(page):
    def link(one, other):
        return rows(page, "#links").filter(has_text=one).filter(has_text=other).locator("td").nth(3)

    with ctrlplane.embedded() as ctrl, Mesh(ctrl.url) as mesh:
        hub = mesh.agent("hub")
        mesh.agent("sealed", transports=["tcp"], encrypt=True)
        mesh.agent("plain", transports=["tcp"])
        mesh.agent("near")
        for alias in ("sealed", "plain", "near"):
            hub.connect_to(alias).wait(DEADLINE)
        with ctrlplane.Client(ctrl.url, mesh.scope) as client:
            for alias, other in itertools.permutations(["gpu-a", "gpu-b"]):
                member = simulated.join(client, record(alias))
                member.heartbeat(Report(1, links={other: LinkReport("rdma", None, "control")}))
        page.goto(ctrl.url)
        expect(page.locator("#links th").nth(3)).to_have_text("Encrypted")
        expect(link("hub", "sealed")).to_have_text("all")
        expect(link("hub", "plain").locator(".warn")).to_have_text("none")
        expect(link("hub", "near")).to_have_text(re.compile("none.*one host"))
        expect(link("gpu-a", "gpu-b")).to_have_text(re.compile("control.*not the data"))
        choose(page, "sealed")
        expect(page.locator("#detail .good", has_text="all")).to_be_visible()


def test_with_a_token_it_shows_nothing_until_it_is_given(page):
    refusals = {"wrong": "refused", "x" * 1024: "refused", "x" * 100_000: "at most 1024 bytes"}
    with ctrlplane.embedded(token="sésame") as ctrl, Mesh(ctrl.url) as mesh:
        mesh.agent("hidden", token="sésame")
        page.goto(ctrl.url)
        expect(page.locator("#login")).to_be_visible()
        assert "hidden" not in page.inner_text("body")
        for token, refusal in [*refusals.items(), ("é" * 600, "at most"), ("a\x01b", "control")]:
            page.fill("#token", token)
            page.keyboard.press("Enter")
            expect(page.locator("#token")).to_have_value("")
            expect(page.locator("#refusal")).to_contain_text(refusal)
            expect(page.locator("#token")).to_be_focused()
        page.reload()
        page.fill("#token", "sésame")
        page.keyboard.press("Enter")
        expect(page.locator("#agents")).to_contain_text("hidden")


@pytest.mark.parametrize(("read_only", "query"), [(False, ""), (True, "?scope=theirs")])
def test_a_scoped_token_opens_its_scope_and_no_other(page, read_only, query):
    with ctrlplane.embedded(token="admin") as ctrl, Mesh(ctrl.url) as mesh:
        mesh.agent("mine", token="admin").register_tensor("my-data", np.zeros(3))
        for scope in ("default", "theirs"):
            mesh.agent("hidden", token="admin", scope=scope)
        page.goto(f"{ctrl.url}/{query}")
        page.fill("#token", ctrlplane.scoped_token(mesh.scope, read_only=read_only, token="admin"))
        page.keyboard.press("Enter")
        expect(page.locator("#agents")).to_contain_text("mine")
        expect(page.locator("#scope option")).to_have_text([mesh.scope])
        assert "theirs" not in page.url

        statuses = set()
        page.on("response", lambda response: statuses.add(response.status))
        choose(page, "mine")
        expect(page.locator("#detail")).to_contain_text("my-data")
        page.get_by_role("button", name="Search every agent").click()
        expect(page.locator("#found-regions")).to_contain_text("my-data")
        assert statuses == {200}
        assert "hidden" not in page.inner_text("body")
        expect(page.locator("#error")).to_be_hidden()


@pytest.mark.thorough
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
        expect(rows(page, "#agents")).to_have_count(8)
        choose(page, "decode-138")
        expect(rows(page, '#detail [data-key="Links"]')).to_have_count(499)


def test_a_killed_agent_stays_in_view_until_its_alias_comes_back(page, own_mesh):
    with ctrlplane.Client(own_mesh.url, own_mesh.scope) as client:
        client.apply_topology({"links": [{"kind": "full-mesh"}]})
    victim = own_mesh.target("victim", labels={"role": "decode"})
    others = [own_mesh.agent(alias) for alias in ("one", "other")]
    page.goto(own_mesh.url)
    expect(page.locator("#summary .good")).to_have_text("3 of 3 links up")
    victim.kill()
    expect(page.locator("#summary")).to_have_text(
        "2 agents · 1 lost · 1 of 1 links up among the rest"
    )
    expect(page.locator("#summary .good")).to_have_count(0)
    expect(rows(page, "#lost")).to_contain_text([re.compile("s ago.*victim.*it was killed")])
    expect(rows(page, "#agents").first).to_contain_text(re.compile("victim.*role=decode.*lost"))
    expect(page.locator("#graph circle.absent")).to_have_text("victim")
    expect(rows(page, "#events").filter(has_text="link-failed")).to_have_count(2)
    others[0].connect_to("victim")
    expect(page.locator("#summary")).to_have_text("2 agents · 1 lost · 1 of 2 links up")
    expect(page.locator("#graph text.broken")).to_have_text(["victim"])
    own_mesh.agent("victim")
    expect(page.locator("#summary")).to_have_text("3 agents · 3 of 3 links up")
    expect(page.locator("#lost")).to_be_hidden()
    expect(rows(page, "#events").first).to_contain_text("it restarted after a loss")


def test_it_shows_the_weights_and_commands_of_real_agents(page, own_mesh):
    trainer, reader = own_mesh.agent("trainer"), own_mesh.agent("reader")
    weights.publish(trainer, "policy", {"w": np.ones(4096, np.float32)}, version=7).wait()
    weights.pull(reader, "policy", into={"w": np.empty(4096, np.float32)}, offer=True)
    reader.announce("weights/other", ["not", "weights"])
    reader.on_command("divide", lambda command: 1 / 0)
    with ctrlplane.Client(own_mesh.url, own_mesh.scope) as client:
        client.submit("divide", id="trial-3")
    page.goto(own_mesh.url)
    cells = ["policy", "7", "available", "trainer", "reader", ""]
    expect(page.locator("#weights td")).to_have_text(cells)
    expect(rows(page, "#jobs")).to_contain_text([re.compile("trial-3.*divide.*failed.*reader")])
    expect(page.locator("#jobs td").last).to_contain_text("ZeroDivisionError", use_inner_text=True)


def test_in_a_gpu_cluster_the_slow_link_comes_first_and_names_stay_distinct(page, cluster):
    page.goto(cluster)
    expect(rows(page, "#links").first).to_contain_text(
        re.compile(rf"{SLOW}rdma.1\sMiB/s.*250\sms.*12\sTransferTimeout")
    )
    expect(rows(page, "#errors")).to_have_text(
        [f"{SLOW}{HUB}TransferTimeout12", f"{CUT_OFF}{HUB}PeerUnavailable3"]
    )
    expect(rows(page, "#agents").first).to_contain_text(re.compile(r"8 GPUs.*0\sB59\sGiB"))
    expect(rows(page, "#agents").filter(has_text=CUT_OFF)).to_contain_text("mlx5_3 down")
    expect(rows(page, "#weights")).to_contain_text(
        ["only 1 of 2 ranks", f"{', '.join(PODS[1:4])}{', '.join(PODS[4:6])}", "available"]
    )
    expect(page.locator("#graph text")).to_have_count(60)
    assert set(page.locator("#graph text").all_text_contents()) == {
        f"…decode-{index}…" for index in range(60)
    }
    page.get_by_role("button", name="Busiest first").click()
    expect(rows(page, "#links").first).to_contain_text(re.compile(rf"{PODS[59]}rdma.14.8\sGiB/s"))
    page.set_viewport_size({"width": 380, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize(
    "aliases",
    [
        ["a" * 30 + middle + "a" * 30 for middle in ("", "b", "c", "bb")],
        [f"prefill-pool-{a}-7d9f8c6b5d-x2v4k-{b}-worker-main-0" for a in "ab" for b in range(3)],
        ["serving-decode-7d9f8c6b5d-x2v4k" + "-rank" * count for count in (3, 4, 5)],
    ],
)
def test_no_two_labels_are_equal(page, cluster, aliases):
    page.goto(cluster)
    script = "async all => [...(await import('./names.js')).shortNames(all).values()]"
    assert len(set(page.evaluate(script, aliases))) == len(aliases)


def test_a_selected_agent_is_shown_whole_and_can_be_searched(page, cluster):
    page.goto(cluster)
    page.fill("#filter", "NEEDLE  role=prefill")  # The first term is at the end of a long status.
    expect(rows(page, "#agents")).to_contain_text([re.compile(f'{HUB}.*"zone":"needle"')])
    choose(page, HUB)
    links, status, regions, nics = (
        rows(page, f'#detail [data-key="{name}"]')
        for name in ("Links", "Status", "Regions", "NICs")
    )
    expect(links).to_have_count(59)
    expect(links.first).to_contain_text(re.compile(f"{CUT_OFF}down.*no rail works"))
    expect(page.locator("#graph path")).to_have_count(59)
    expect(page.locator("#detail")).to_contain_text("8 \u00d7 NVIDIA H100")
    expect(nics).to_have_count(4)
    expect(status).to_have_count(302)
    page.locator("#detail").get_by_role("button", name="Show more").click()
    expect(regions).to_have_count(simulated.REGIONS)
    page.fill("#search", "layer-1199 cuda")
    expect(regions).to_contain_text(["kv/layer-1199"])
    page.fill("#search", "shard-0299")
    expect(status).to_have_text(["shards[299]shard-0299"])


def test_the_regions_of_a_whole_scope_can_be_searched(page):
    with ServerThread(Settings(lease=600)) as server, ctrlplane.Client(server.url) as client:
        for alias, names in [("many", map(str, range(10_001))), ("one", [f"kv-{MARKUP}", "other"])]:
            regions = {name: Region(name, 1024, "r") for name in names}
            simulated.join(client, record(alias), Changes(regions))
        with ctrlplane.Client(server.url, "other") as other:
            simulated.join(other, record("elsewhere"))
        page.goto(server.url)
        page.fill("#region-query", "<IMG kv")
        page.keyboard.press("Enter")
        expect(rows(page, "#regions")).to_contain_text([f"onekv-{MARKUP}"])
        expect(page.locator("#regions")).to_contain_text("has covered 2 of 2 agents.")
        page.fill("#region-query", "many")
        page.keyboard.press("Enter")
        expect(page.locator("#regions")).to_contain_text("Only the first 10,000 of 10,001")
        page.locator("#regions").get_by_role("button", name="Show more").click()
        expect(rows(page, "#regions")).to_have_count(500)

        page.route("**/v1/resource?*alias=one", lambda route: route.fulfill(status=502))
        page.get_by_role("button", name="Search every agent").click()
        expect(page.locator("#regions")).to_contain_text(re.compile("1 of 2 agents.*status 502"))
        page.select_option("#scope", "other")
        expect(page.locator("#agents")).to_contain_text("elsewhere")
        expect(page.locator("#found-regions")).to_be_empty()


def test_a_status_is_shown_exactly_and_unlisted_regions_are_explained(page):
    with ServerThread(Settings(lease=600)) as server, ctrlplane.Client(server.url) as client:
        status = {"ns": 1798734927367234501, "a.b": 0.5, "a": {"b": "12"}}
        report = Report(1, status=status, load=Load(regions=3))
        simulated.join(client, record("one")).heartbeat(report)
        page.goto(server.url)
        choose(page, "one")
        cells = ["ns", "1798734927367234501", '"a.b"', "0.5", "a.b", "12"]
        expect(page.locator('#detail [data-key="Status"] td')).to_have_text(cells)
        expect(page.locator('#detail [data-key="Regions"]')).to_contain_text("It lists none")


def test_the_filter_takes_several_terms_and_says_what_it_hides(page, cluster):
    page.goto(cluster)
    page.fill("#filter", "gpu-node-2 role=decode")
    expect(rows(page, "#agents")).to_have_count(8)
    expect(rows(page, "#down-links")).to_contain_text([CUT_OFF])
    page.fill("#filter", "gpu-node-2 rack=r1")
    expect(page.locator("#agents")).to_contain_text("The filter hides all 60.")
    expect(page.locator("#down-links")).to_contain_text("The filter hides the only one.")
    page.fill("#filter", "")
    choose(page, SLOW)
    expect(rows(page, '#detail [data-key="Links"]')).to_have_count(1)
    expect(rows(page, "#down-links")).to_contain_text([CUT_OFF])


def test_a_refresh_keeps_focus_selection_scroll_and_clicks(page):
    with ServerThread(Settings(lease=600)) as server, ctrlplane.Client(server.url) as client:
        members = [simulated.join(client, record(f"m-{index}")) for index in range(40)]
        members[30].heartbeat(Report(1, status={"step": 1}))
        page.set_viewport_size({"width": 1400, "height": 600})
        page.goto(server.url)
        row = rows(page, "#agents").filter(has_text="m-30")
        row.get_by_role("button").focus()
        row.locator("td").last.evaluate("cell => getSelection().selectAllChildren(cell)")
        box = page.locator("#agents .scroll")
        top = row.bounding_box()["y"]
        assert box.evaluate("box => box.scrollTop") > 0
        assert page.evaluate("scrollY") > 0

        members[30].heartbeat(Report(2, status={"step": 2}, state="draining"))
        simulated.join(client, record("a-newcomer"))
        expect(page.locator("#agents")).to_contain_text("a-newcomer")
        expect(row).to_contain_text("draining")
        expect(row.get_by_role("button")).to_be_focused()
        assert page.evaluate("getSelection().toString()").strip() == '{"step":1}'
        expect(row.locator("[data-held]")).to_have_count(1)
        assert row.bounding_box()["y"] == pytest.approx(top, abs=2)

        row.get_by_role("button").hover()
        page.mouse.down()
        members[29].leave(DEADLINE)
        expect(page.locator("#summary")).to_contain_text("40 agents")
        page.mouse.up()
        expect(page.locator("#detail-name")).to_have_text("m-30")
        expect(row).to_contain_text('{"step":2}')


def test_stale_data_shows_its_age_when_scrolled_and_never_under_another_scope(page):
    server = ServerProcess("--port", 0, "--lease", 600)
    with server.process:
        try:
            server.wait_ready()
            for scope in ("default", "other"):
                with ctrlplane.Client(server.url, scope) as client:
                    simulated.join(client, record(f"in-{scope}"))
            page.clock.install()
            page.set_viewport_size({"width": 800, "height": 400})
            page.goto(server.url)
            expect(page.locator("#agents")).to_contain_text("in-default")
            server.process.send_signal(signal.SIGSTOP)  # A frozen server gives no error.
            page.locator("#jobs").scroll_into_view_if_needed()
            page.clock.fast_forward(20_000)
            expect(page.locator("#error")).to_contain_text(re.compile(r"it is 2\d\ss old"))
            expect(page.locator("#error")).to_be_in_viewport(ratio=1)
            page.select_option("#scope", "other")
            assert "in-default" not in page.locator("body").text_content()
            expect(page.locator("#summary")).to_be_empty()
            server.process.send_signal(signal.SIGCONT)
            expect(page.locator("#agents")).to_contain_text("in-other")
            expect(page.locator("#error")).to_be_hidden()
        finally:
            server.process.kill()
