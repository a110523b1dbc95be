"""Pages of any sizes, in any tiers and any order, are streamed and written back."""

import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from tallyboost.devices import open_device
from tallyboost.engine.store.budget import MemoryBudget
from tallyboost.engine.store.page_store import (
    DEVICE_TIER,
    DISK_TIER,
    HOST_TIER,
    STATE_GROUP,
    Page,
    PageStore,
)
from tallyboost.engine.store.streaming import BufferAccess, PageStreamer

PAGES = st.lists(
    st.tuples(st.sampled_from([DEVICE_TIER, HOST_TIER, DISK_TIER]), st.integers(1, 3000)),
    min_size=1,
    max_size=7,
)


@given(datasets=st.lists(PAGES, min_size=1, max_size=3))
# A transfer slot's largest page is not on disk.
@example(datasets=[[(DISK_TIER, 1), (DISK_TIER, 1), (HOST_TIER, 3000)]])
def test_writes_to_streamed_pages_persist(two_memories, tmp_path, datasets):
    store = PageStore(MemoryBudget(1, 1, "gpu_memory"), str(tmp_path), True)
    with open_device(two_memories) as device, PageStreamer(device, lambda: None) as streamer:

        def fill_margins(view):
            page = view.page
            view.arrays["margin"][:] = device.xp.arange(page.row_count) + pages.index(page)

        def double_margins(view):
            view.arrays["margin"] *= 2

        for dataset in datasets:
            pages = [Page(n, {STATE_GROUP: 4}, {STATE_GROUP: tier}, None) for tier, n in dataset]
            for page in pages:
                store.allocate_buffer(device, page, "margin", (page.row_count,), np.int32)
            streamer.for_each_page(pages, BufferAccess((), ("margin",)), fill_margins)
            streamer.for_each_page(pages, BufferAccess(("margin",), ("margin",)), double_margins)
            views = streamer.iter_pages(pages, BufferAccess(("margin",)))
            expected = [(2 * (np.arange(p.row_count) + n)).tolist() for n, p in enumerate(pages)]
            assert [view.arrays["margin"].tolist() for view in views] == expected
    store.close()
