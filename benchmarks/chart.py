"""Draws the burst as an SVG bar chart, from the JSON that the benchmark wrote.

python -m benchmarks.burst --json figures.json
python -m benchmarks.chart figures.json docs/burst.svg
"""

import argparse
import json
from html import escape
from pathlib import Path

BROKERS = {"redis": "Redis", "rabbitmq": "RabbitMQ"}
WIDTH, LEFT, LONGEST_BAR, ROW = 760, 170, 390, 26
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.heading { font-weight: 600 } .title { font-size: 15px; font-weight: 600 } .note { fill: #59636e }
.page { fill: #fff } .ours { fill: #0969da } .peer { fill: #818b98 }
.bare { fill: none; stroke: #818b98; stroke-dasharray: 3 2 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .note { fill: #9198a1 } .page { fill: #0d1117 } .ours { fill: #4493f8 }
}
"""


def draw(burst):
    due = burst["options"]["due"]
    groups = {title: _timings(burst["figures"], broker) for broker, title in BROKERS.items()}
    quickest = min(figure["value"] for figures in groups.values() for figure in figures.values())
    title = f"Messages a second, when {due:,} crontab entries come due at once"
    parts, y = [_text(16, 28, title, "title")], 36
    for broker, figures in groups.items():
        if figures:
            y += ROW + 4
            parts.append(_text(16, y, broker, "heading"))
        for name, figure in sorted(figures.items(), key=lambda item: item[1]["value"]):
            y += ROW
            seconds = figure["value"]
            length = LONGEST_BAR * quickest / seconds
            kind = "ours" if name == "taskq" else "bare" if name.startswith("bare") else "peer"
            projected = ", projected" if "projected" in figure["note"] else ""
            label = f"{due / seconds:,.0f} ({seconds:.3g} s{projected})"
            parts += [
                _text(28, y, name, "heading" if kind == "ours" else ""),
                f'<rect class="{kind}" x="{LEFT}" y="{y - 14}" width="{length:.1f}" height="18"/>',
                _text(round(LEFT + length + 8), y, label, ""),
            ]
    y += ROW + 8
    parts.append(_text(16, y, "Dashed: a loop that only sends, with no store or confirms.", "note"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 16}" role="img">\n'
        f"<title>{title}</title>\n<style>{STYLE}</style>\n"
        '<rect class="page" width="100%" height="100%"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


def _timings(figures, broker):
    return {
        figure["name"].removeprefix(f"{broker}: "): figure
        for figure in figures
        if figure["name"].startswith(f"{broker}: ") and figure["unit"] == "s"
    }


def _text(x, y, text, kind):
    return f'<text class="{kind}" x="{x}" y="{y}">{escape(text)}</text>'


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    options.chart.write_text(draw(json.loads(options.figures.read_text())["topics"]["burst"]))
