"""Extract the commands of docs/operator.md."""

import re

from eptilab.paths import PROJECT_DIR


def get_commands(section_title):
    """Return the indented lines of the section with the heading `section_title`."""
    guide_text = (PROJECT_DIR / "docs/operator.md").read_text().replace("\\\n", "")
    sections = re.split(r"^#+ (.*)\n", guide_text, flags=re.MULTILINE)
    commands = re.findall(r"^    (\S.*)", sections[sections.index(section_title) + 1], re.MULTILINE)
    assert commands, f"section '{section_title}' of docs/operator.md has no commands"
    return commands


def get_script(section_title):
    return "\n".join(get_commands(section_title))
