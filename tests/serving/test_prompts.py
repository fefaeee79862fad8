import pytest

from eplb import EplbError
from eplb.serving._prompts import read_prompts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "héllo\n{x} two\n",
        "héllo\r\n\r\n{x} two",
        '{"prompt": "héllo"}\n\n{"Text": "{x} two", "id": 3}\n',
        '[\n {"prompt": "héllo"},\n "{x} two"\n]',
    ],
)
def test_prompts_are_read_as_people_save_them(text, encoding, tmp_path):
    (tmp_path / "prompts").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "prompts") == ["héllo", "{x} two"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "no prompts"),
        (b"caf\xe9", "not UTF-8"),
        (b'{"prompt": "a"}\n{"prompt": ', "line 2 .* not JSON"),
        (b'["a", {"question": "b"}]', "item 2 .* no prompt"),
        (b'{"question": "a"}', "line 1 .* no prompt"),
    ],
)
def test_a_bad_prompt_file_is_named_with_its_cause(content, cause, tmp_path):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(EplbError, match=cause):
        read_prompts(tmp_path / "prompts")


def test_a_broken_json_list_is_refused_at_the_line_of_its_mistake(tmp_path):
    (path := tmp_path / "prompts.json").write_text('[\n"one",\n"two" "three"\n]')
    with pytest.raises(EplbError, match="line 3 column 7"):
        read_prompts(path)
