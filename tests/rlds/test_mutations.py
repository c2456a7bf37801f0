import numpy as np
import pytest
from crc32c import crc32c

from oxe_loader.sources.rlds import wire, wire_reference
from tests.rlds.mutations import check_bytes, check_shard, framed, mutate, sound_record


@pytest.fixture(params=["as built", "python"])
def loops(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(wire, "loops", wire_reference)


def test_mutated_records_never_crash_the_scan():
    random, records = np.random.default_rng(0), [sound_record(length) for length in range(4)]
    for number in range(600):
        check_bytes(mutate(records[number % 4], random))


def test_a_damaged_shard_gives_sound_episodes_or_faults(loops):
    random, shard = np.random.default_rng(1), framed(*map(sound_record, (2, 3, 1)))
    assert not check_shard(shard, 3).faults
    for damaged in [mutate(shard, random) for _ in range(150)] + [shard[:end] for end in range(0, len(shard), 23)]:
        scan = check_shard(damaged, 3)
        faulty = {episode for fault in scan.faults for episode in fault.episodes}
        assert bool(faulty) == (damaged != shard)
        assert scan.lengths.tolist() == [0 if e in faulty else length for e, length in enumerate((2, 3, 1))]


def test_checksums_of_runs_of_any_length(loops):
    random = np.random.default_rng(2)
    data = random.bytes(200_000)
    for count in range(12):
        spans = np.sort(random.integers(0, random.choice([20, len(data)]), (count, 2)))
        assert wire.checksums(memoryview(data), spans).tolist() == [crc32c(data[a:b]) for a, b in spans]


def test_long_lists_of_varints(loops):
    values = np.random.default_rng(3).integers(0, 256, 3_000_000)
    stored = np.stack([values, np.ones_like(values)], axis=1)[np.stack([values >= 0, values > 127], axis=1)]
    data = memoryview(stored.astype(np.uint8).tobytes())
    places = np.array([0, 1, 1, 100_000, 2_999_999, 3_000_000])
    assert wire.count_values(wire.INTEGERS, data) == len(values)
    assert wire.value_offsets(wire.INTEGERS, data, places).tolist() == [n + (values[:n] > 127).sum() for n in places]
    assert (wire.integers(data) == values).all()
