"""The manual's alert rules, in Prometheus's own `promtool`."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.servers import program

MANUAL = Path(__file__).parents[2] / "docs/observability.md"


@pytest.fixture
def promtool(tmp_path):
    [rules] = re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "rules.yml").write_text(rules)

    def run(*arguments):
        command = [program("promtool"), *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def test_the_rules_are_valid(promtool):
    promtool("check", "rules", "rules.yml")


@pytest.mark.parametrize(
    ("series", "values", "alert"),
    [
        ('taskq_runs_total{actor="a",outcome="succeeded"}', "0+5x30", None),
        ('taskq_health_findings{kind="paused",severity="warning"}', "1x30", None),
        ('taskq_runs_total{actor="a",outcome="failed"}', "0x25 1x5", "RunsFail"),
        ('taskq_runs_total{actor="a",outcome="lost"}', "_x25 1x5", "RunsFail"),
        ('taskq_runs_total{actor="a",outcome="lost"}', "1x30", None),
        ('taskq_cron_overdue_successes{actor="a"}', "1x30", "SuccessIsOverdue"),
        ('taskq_health_findings{kind="keeps_failing",severity="problem"}', "1x30", "NotHealthy"),
        ('taskq_health_findings{kind="not_started",severity="warning"}', "3x30", "JobsAreStuck"),
    ],
)
def test_each_trouble_raises_its_alert_and_no_other(promtool, tmp_path, series, values, alert):
    given = {series: values, "taskq_beat_live": "1x30"}
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
    firing["exp_samples"] = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": each} for name, each in given.items()],
        "promql_expr_test": [firing],
    }
    (tmp_path / "test.yml").write_text(json.dumps({"rule_files": ["rules.yml"], "tests": [test]}))
    promtool("test", "rules", "test.yml")
