"""A report's sections, for a terminal."""

from workbench.views.check_summary import Section


def sections_text(headline: str, sections: list[Section]) -> str:
    lines = [headline]
    for section in sections:
        titles = [section.title, *[""] * len(section.lines)]
        lines += [f"  {title:<11}{line}".rstrip() for title, line in zip(titles, section.lines)]
    return "\n".join(lines)
