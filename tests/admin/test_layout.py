"""How dates and right-to-left names break over lines, in Chromium."""

from celery_taskq_beat import create_schedule, schedule_once
from celery_taskq_beat.admin import asgi_app
from tests.admin import scene

ARABIC = "تقرير المبيعات اليومي لفرع الرياض (النسخة الثانية) وجميع الفروع الأخرى في المنطقة"
# For each piece of text that matches: on how many lines it stands, and in which direction.
PIECES = """pattern => {
  const walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
  const found = [];
  while (walker.nextNode()) {
    const node = walker.currentNode, range = document.createRange();
    if (!new RegExp(pattern).test(node.data.trim())) continue;
    range.selectNodeContents(node);
    found.push({
      text: node.data.trim(),
      lines: new Set([...range.getClientRects()].map(it => it.top)).size,
      direction: getComputedStyle(node.parentElement).direction,
    });
  }
  return found.filter(it => it.lines);
}"""


def test_dates_stay_whole_and_arabic_names_stand_apart(app, beat, task):
    handle = create_schedule(task, "1h", name=ARABIC, static_payload={"error": "declined"})
    schedule_once(task, run_in="1d", run_key=ARABIC)
    beat.run(*beat.advance(hours=1))
    beat.advance(minutes=1)

    with scene.chromium() as browser, scene.served(asgi_app(app, token=scene.TOKEN)) as url:
        page = browser.new_page(base_url=url)
        scene.sign_in(page, "/")
        for path in ("/", "/schedules", f"/schedules/{handle.id}", "/fires", "/once", "/changes"):
            page.goto(path)
            for width in (375, 768, 1020):
                page.set_viewport_size({"width": width, "height": 700})
                dates = page.evaluate(PIECES, r"^2027-\S+ \S+ UTC$")
                assert {it["lines"] for it in dates} == (set() if path == "/" else {1}), path
                names = page.evaluate(PIECES, "الرياض")
                assert {(it["text"], it["direction"]) for it in names} == {(ARABIC, "rtl")}, path
