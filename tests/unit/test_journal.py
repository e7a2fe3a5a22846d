"""A coordinator holds a record for every step, so their size limits the size of a build."""

import tracemalloc

from farm.journal import StepRecord


def test_a_record_does_not_grow_as_its_fields_are_assigned():
    records = [StepRecord(number=n, kind="compile", name="k", target="Add", scope="soc") for n in range(1000)]
    tracemalloc.start()
    try:
        for record in records:
            for name, value in record:
                setattr(record, name, value)
        grown, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert grown / len(records) < 500
