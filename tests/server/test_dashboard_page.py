"""The dashboard's page in real Chromium, showing the states of a small run that is staged once."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedloom.common.events import Event
from fedloom.server.monitoring.dashboard.http_server import DashboardServer
from fedloom.server.monitoring.dashboard.state import page_state
from fedloom.server.monitoring.dashboard.timeline import Timeline
from fedloom.server.monitoring.status import view_of
from support.browser import LAN_HOST, open_page
from support.federation import Federation, until

pytestmark = pytest.mark.slow

NAMES = [f"universitaetsklinikum_schleswig_holstein_campus_{city}" for city in ("kiel", "luebeck")]
# For each visible text, its contrast ratio with the background behind it, as WCAG 2 defines it.
CONTRASTS = """() => {
  const luminance = (color) => {
    const [r, g, b] = color.match(/[\\d.]+/g).map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b;
  };
  const background = (node) => {
    const color = getComputedStyle(node).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? background(node.parentElement) : color;
  };
  return [...document.querySelectorAll("body *")]
    .filter((node) => node.checkVisibility())
    .filter((node) => [...node.childNodes].some((child) => child.data?.trim()))
    .map((node) => {
      const ink = getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"];
      const [light, dark] = [ink, background(node)].map(luminance).sort((a, b) => b - a);
      return [node.textContent, (light + 0.05) / (dark + 0.05)];
    });
}"""


async def stage(folder):
    """Return the state of a run under attack after three rounds, when a site has just left."""
    settings = {"dataset": "private", "holdout": 0, "rounds": 9, "attack": "noise"}
    async with Federation(folder, (1234, 567), **settings) as federation:
        run = federation.run
        async with federation.scripted(name=NAMES[0]) as first:
            async with federation.scripted(name=NAMES[1]) as second:
                for script in (first, second) * 3:
                    weights = await script.request()
                    await script.upload({name: 0.9 * value for name, value in weights.items()})
                await until(lambda: len(federation.texts("round")) == 4)
            await until(lambda: federation.texts("leave"))
            run.events.emit("warning", "Warning: a staged one.", about="scores", symptom="staged")
            run.events.publish(Event("refusal", "Refused.", {"client": NAMES[0], "shard": 0}))
            run.events.publish(Event("join", "Joined.", {"client": NAMES[0], "shard": 0}))
            return page_state(view_of(run), Timeline(federation.events))


@pytest.fixture(scope="module")
def staged(tmp_path_factory):
    with ThreadPoolExecutor(1) as thread:  # Playwright's event loop occupies this thread.
        return thread.submit(asyncio.run, stage(tmp_path_factory.mktemp("run"))).result()


@pytest.fixture(scope="module")
def browser():
    with open_page() as page_and_expect:
        yield page_and_expect


@contextlib.contextmanager
def serving(state, port=0):
    """Serve the dashboard with whatever the dict `state` holds, and give the port."""
    server = DashboardServer.start("127.0.0.1", port)
    server.allowed_hosts.add(LAN_HOST)
    stop = threading.Event()

    def publish():
        while not stop.wait(0.5):
            server.publish(json.dumps(state))
        server.publish(json.dumps(state))

    (thread := threading.Thread(target=publish)).start()
    try:
        yield server.server_port
    finally:
        stop.set()
        thread.join()
        server.close()


@pytest.fixture
def page(browser, staged):
    page, expect = browser
    page.set_viewport_size({"width": 1280, "height": 800})
    with serving(staged) as port:
        page.goto(f"http://127.0.0.1:{port}")
        expect(page.locator("#metrics")).to_contain_text("3 of 9")
        yield page


def test_ten_tabs_on_a_lan_address_load_and_see_the_last_state(browser, staged):
    page, expect = browser
    state = dict(staged)
    with page.context.browser.new_context() as context:
        with serving(state) as port:
            tabs = [context.new_page() for _ in range(10)]
            for tab in tabs:
                tab.goto(f"http://{LAN_HOST}:{port}")
            assert tabs[-1].evaluate("[isSecureContext, document.hidden]") == [False, False]
            state["waiting_for"] = "a change"
            for tab in tabs:
                expect(tab.locator("#status")).to_have_text("Waiting for a change.")
            state |= {"finished": True, "result": "Finished."}
        for tab in tabs:
            expect(tab.locator("#status")).to_have_text("Finished.")


def test_the_page_says_what_to_do_without_its_server_and_shows_no_other_run(browser, staged):
    page, expect = browser
    with serving(staged | {"seconds_left": 30}) as port:
        page.goto(f"http://127.0.0.1:{port}")
        expect(page.locator("#metrics")).to_contain_text("Time left")
    expect(page.locator("#advice")).to_contain_text("run the same command to resume")
    assert "Time left" not in page.locator("#metrics").inner_text()

    with serving(staged | {"run_key": "0", "run": "second", "round": 7}, port):
        expect(page.locator("#advice")).to_contain_text("Another run, second, now has this address")
        assert page.locator("#run").inner_text() == staged["run"]
        assert "3 of 9" in page.locator("#metrics").inner_text()
    with serving(staged | {"round": 4}, port):
        expect(page.locator("#metrics")).to_contain_text("4 of 9")
        expect(page.locator("#advice")).to_be_hidden()


def test_the_page_is_drawn_without_a_further_request_and_keeps_markup_as_text(browser, staged):
    page = browser[0]
    name = "</script><img src=x><!--"
    server = DashboardServer.start("127.0.0.1", 0)
    server.publish(json.dumps(staged | {"run": name, "is_pausing": True, "result": ""}))
    page.route("**/next*", lambda route: None)  # These requests are never answered.
    try:
        page.goto(f"http://127.0.0.1:{server.server_port}")
        assert page.text_content("#run") == name and not page.locator("img").count()
        assert page.text_content("#status").endswith("is done. The next one starts shortly.")
    finally:
        page.unroute_all(behavior="ignoreErrors")
        page.goto("about:blank")
        server.close()


def test_the_keyboard_reaches_every_value_of_a_chart(browser, page, staged):
    _, expect = browser
    slider = page.get_by_role("slider", name="Loss")
    for _ in range(3):
        page.keyboard.press("Tab")
        if slider.evaluate("node => node === document.activeElement"):
            break
    expect(slider).to_be_focused()
    for key, number in ("Home", 0), ("ArrowRight", 1), ("End", 3), ("ArrowLeft", 2):
        page.keyboard.press(key)
        spoken = slider.get_attribute("aria-valuetext").split(", ")
        assert spoken == page.locator(".tooltip div").all_text_contents()
        assert spoken[0] == f"round {number}"
        loss = float(spoken[1].removeprefix("test set: "))
        assert loss == pytest.approx(staged["points"][number]["test_loss"], rel=1e-3)


@pytest.mark.parametrize("width", [360, 390])
def test_a_phone_shows_whole_names_and_the_sample_counts(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    is_whole = "node => node.scrollWidth <= node.clientWidth && node.checkVisibility()"
    names = page.locator("#clients td:nth-child(2), #timeline tbody th div")
    sizes = page.locator("#clients td:nth-child(4)")
    assert sizes.all_inner_texts() == ["1,234", "567"]
    for name, cell in zip(NAMES * 2, names.all(), strict=True):
        assert name in cell.inner_text()
    for cell in *names.all(), *sizes.all():
        box = cell.bounding_box()
        assert cell.evaluate(is_whole) and 0 <= box["x"] < box["x"] + box["width"] <= width


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_the_contrast_that_wcag_aa_asks_for(page, scheme):
    page.emulate_media(color_scheme=scheme)
    contrasts = page.evaluate(CONTRASTS)
    assert {"Warning: a staged one.", "attacker", "absent", "✕", "▲!"} <= dict(contrasts).keys()
    assert [(text, ratio) for text, ratio in contrasts if ratio < 4.5] == []


def test_an_attack_and_a_departure_are_announced(page):
    assert "the attack noise by shard 0" in page.locator("#attack").inner_text()
    rows = page.locator("#clients td:nth-child(2)").all_inner_texts()
    assert rows == [f"{NAMES[0]} attacker", NAMES[1]]
    assert page.locator("#departures").inner_text().startswith(f"{NAMES[1]} left after round 3: ")


def test_withheld_counts_are_not_drawn_as_zero(browser, staged):
    page, expect = browser
    classes = [{"name": "no", "counts": [1000, 0]}, {"name": "yes", "counts": [234, 0]}]
    with serving(staged | {"has_classes": True, "classes": classes}) as port:
        page.goto(f"http://127.0.0.1:{port}")
        expect(page.locator("#classes")).to_contain_text("class counts withheld")
    known, withheld = page.locator("#clients .bar").all()
    assert known.get_attribute("aria-label") == "no: 1000, yes: 234"
    assert withheld.get_attribute("aria-label") == "class counts withheld"
    ratio = withheld.bounding_box()["width"] / known.bounding_box()["width"]
    assert ratio == pytest.approx(567 / 1234, abs=0.01)
