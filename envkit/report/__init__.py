"""Rendering a report: as text or Markdown for people, and as JSON, JUnit or GitHub's annotations for programs."""

from envkit.errors import EnvkitError
from envkit.report.as_github import render_github
from envkit.report.as_json import render_json
from envkit.report.as_junit import render_junit
from envkit.report.as_markdown import render_markdown
from envkit.report.as_text import render_text
from envkit.rules import Report


def render(report: Report, format: str = "text", *, show_all: bool = False, width: int = 110) -> str:
    """Return the report as `text`, `json`, `markdown`, `junit` or `github`.

    Text and Markdown summarise many minor differences in one line, unless `show_all` is true. The others always
    hold every finding.
    """
    if format == "text":
        return "".join("".join(text for text, _ in line) + "\n" for line in render_text(report, width, show_all))
    if format == "json":
        return render_json(report)
    if format == "markdown":
        return render_markdown(report, show_all)
    if format == "junit":
        return render_junit(report)
    if format == "github":
        return render_github(report)
    raise EnvkitError(f"there is no format '{format}'; choose from text, json, markdown, junit, github")
