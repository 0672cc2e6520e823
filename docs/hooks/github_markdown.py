"""Build the site from Markdown that is written to be read on GitHub.

The README becomes the home page. A file outside docs/ that a page links to becomes a page under
repository/, so that the link also works offline.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
HOOKS = DOCS / "hooks"
README = ROOT / "README.md"

# Code is matched too, so that what looks like a link inside it is left alone.
CODE_OR_LINK = re.compile(
    r"^```.*?^```|`[^`\n]*`|\[(?P<text>[^\]]*)\]\((?!\w+:)(?P<path>[^)#]+)(?P<anchor>[^)]*)\)",
    re.DOTALL | re.MULTILINE,
)
TABLE_ROW = re.compile(r"^\|.*", re.MULTILINE)
CODE_SPAN = re.compile(r"`[^`]*`")

LISTING = """\
---
search:
  exclude: true
---
# `{name}`

````{language}
{text}
````
"""


def on_files(files, config):
    sources = [README, *(Path(page.abs_src_path) for page in files.documentation_pages())]
    for source in sources:  # `_page` appends to the list
        uri = _uri(source)
        if _is_in_manual(source):
            files.get_file_from_path(uri).content_string = _page(source, sources)
        else:
            files.append(File.generated(config, uri, content=_page(source, sources)))
    return files


def _page(source, sources):
    """Return a file as the site's Markdown, and add the files that it links to to `sources`."""
    text = source.read_text()
    if source.suffix != ".md":
        return LISTING.format(name=source.relative_to(ROOT), language=source.suffix[1:], text=text)

    def relink(link):
        if not link["path"]:
            return link[0]
        target = (source.parent / link["path"]).resolve()
        if (target / "README.md").exists():
            target /= "README.md"
        if target.is_dir():
            return link["text"]
        if target.exists() and not _is_in_manual(target) and target not in sources:
            sources.append(target)
        path = posixpath.relpath(_uri(target), posixpath.dirname(_uri(source)) or ".")
        return f"[{link['text']}]({path}{link['anchor']})"

    return TABLE_ROW.sub(_unescape_pipes, CODE_OR_LINK.sub(relink, text))


def _is_in_manual(path):
    return path.is_relative_to(DOCS) and not path.is_relative_to(HOOKS)


def _uri(path):
    if path == README:
        return "index.md"
    if _is_in_manual(path):
        return path.relative_to(DOCS).as_posix()
    # MkDocs leaves out whatever has a name that starts with a dot, such as .ci.
    name = "/".join(part.lstrip(".") for part in path.relative_to(ROOT).parts)
    return f"repository/{name.removesuffix('.md')}.md"


def _unescape_pipes(row):
    """GitHub needs a backslash before a pipe in a table's code. MkDocs would show it."""
    return CODE_SPAN.sub(lambda code: code[0].replace(r"\|", "|"), row[0])
