"""Orders whose status changes from one export to the next."""

import pytest

import ncf_jax as ncf
from ncf_jax.data import merging

HEADER = "user,item,time,quantity,status\n"
OTHER = "b,x,2024-03-01 09:00:00,1,paid\n"


@pytest.mark.parametrize("settings", [{}, {"repeats": "count"}, {"events": ["paid=3", "pending"]}])
@pytest.mark.parametrize(
    ("before", "after", "bought", "rejected"),
    [
        (["pending"], ["failed"], 0, 0),
        (["pending"], ["cancelled"], 0, 1),
        (["failed"], ["paid"], 1, 0),
        (["paid", "failed"], ["paid", "failed"], 1, 0),
        (["paid", "failed"], ["paid"], 1, 0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*has no events of the type")
def test_a_later_status_replaces_an_earlier_one(
    read, write, tmp_path, settings, before, after, bought, rejected
):
    first, second = (
        read(
            write(HEADER + OTHER + "".join(f"a,x,2024-03-01 10:00:00,2,{s}\n" for s in statuses), name),
            **settings,
        )
        for statuses, name in ((before, "log/1.csv"), (after, "log/2.csv"))
    )
    appended = merging.merged(ncf.split(first, split="none"), second, tmp_path / "merged")
    for data in (read(tmp_path / "log", **settings), appended):
        assert len(data.events()) == 1 + bought
        assert len(ncf.split(data, split="none").rejected(["a"])) == rejected
