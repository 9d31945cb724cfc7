from rlhf.models.chat import Fitted
from rlhf.trainers import id_cache


def test_rows_are_rendered_once_while_there_is_room_and_give_the_same_ids_after(monkeypatch):
    monkeypatch.setattr(id_cache, "MOST_BYTES", id_cache.OVERHEAD + 20)
    rows, rendered = ["ab", "cde", "f"], []
    cache = id_cache.IdCache(lambda row: rendered.append(row) or Fitted([list(row.encode())], False))
    for row in rows:
        cache.fit(row)
    assert list(map(cache.ids, rows)) == [[[97, 98]], [[99, 100, 101]], [[102]]]
    assert rendered == [*rows, "f"]
