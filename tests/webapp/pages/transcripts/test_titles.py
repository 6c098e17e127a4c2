import pytest

from webapp.pages.transcripts.titles import with_code


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("uses `search` after `cat <a>`", "uses <code>search</code> after <code>cat &lt;a&gt;</code>"),
        ("<b>runs</b> `git l…", "&lt;b&gt;runs&lt;/b&gt; `git l…"),
    ],
)
def test_code_in_backticks_is_marked_and_all_else_stays_text(text, shown):
    assert with_code(text) == shown
