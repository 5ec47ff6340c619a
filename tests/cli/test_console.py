import pytest

from opulate.cli import console

LONG = "Default/network/backbone/conv1/Conv2D-op91"


@pytest.fixture
def table(monkeypatch, capsys):
    def lines(width):
        monkeypatch.setattr(console, "_UNWRAPPED", width)
        rows = [(LONG, 7, "stride=[1,1] pad_mode=VALID kernel_size=[5,5]"), ("名前", 1234, "")]
        console.print_table(("Node", ">Size", "Parameters"), rows)
        return capsys.readouterr().out.splitlines()

    return lines


def test_a_wide_table_has_a_line_for_each_row(table):
    assert table(200) == [
        f"{'Node':44}Size  Parameters",
        f"{LONG}     7  stride=[1,1] pad_mode=VALID kernel_size=[5,5]",
        f"名前{'':40}1234",
    ]


def test_a_narrow_table_never_breaks_a_name(table):
    assert table(40) == [
        "Node",
        "  Size  Parameters",
        LONG,
        "     7  stride=[1,1] pad_mode=VALID",
        "        kernel_size=[5,5]",
        "名前",
        "  1234",
    ]
