"""The page with 1,000 peers and 10,000 rounds of generated state: how soon it is usable, and what updates take."""

import gzip
import json
import site
import time
from pathlib import Path
from statistics import median

site.addsitedir(str(Path(__file__).parents[1] / "tests"))

from support.browser import chromium, open_page
from support.processes import fetch
from support.scenes import MadeUp, serving
from timing import print_machine, print_table

TURNS = 9


def main() -> None:
    print_machine()
    run = MadeUp(trainers=63, rollouts=936)
    run.commit(10_000)
    run.greet()
    loads, sorts, delays = [], [], []
    with serving(run.scene) as url, chromium() as browser:
        for turn in range(TURNS):
            page, _ = open_page(browser, url)  # with a cache of its own, and the first time a cold server too
            page.locator("#peers td").first.wait_for()
            loads.append(page.evaluate("new Promise(done => requestAnimationFrame(() => done(performance.now())))"))
            began = time.monotonic()
            page.get_by_role("button", name="Name").click()
            page.locator("#peers tbody:first-of-type", has_text="bootstrap-1").wait_for()
            sorts.append(1000 * (time.monotonic() - began))
            time.sleep(turn / TURNS)  # so that rounds end at any point between two polls
            began = time.monotonic()
            page.locator("#round", has_text=f"{run.commit().round:,}").wait_for()
            delays.append(1000 * (time.monotonic() - began))
            page.close()

        sizes = {"All that the page shows": (whole := fetch(f"{url}/sections"))}
        update = f"{url}/sections?have={json.loads(whole)['have']}"
        sizes["An update when nothing has changed"] = fetch(update)
        run.commit()
        run.greet()
        sizes["After a new round and news from every peer"] = fetch(update)
        sizes["`/api/v1/state`, for comparison"] = fetch(f"{url}/api/v1/state")

    times = {"Until the page is drawn": loads, "Sorting the peers": sorts, "From a commit to the page": delays}
    print_table(
        ["", "Median ms", "Longest"], ([what, f"{median(ms):.0f}", f"{max(ms):.0f}"] for what, ms in times.items())
    )
    rows = ([what, f"{len(text):,}", f"{len(gzip.compress(text.encode(), 6)):,}"] for what, text in sizes.items())
    print_table(["", "Bytes", "Compressed"], rows)


if __name__ == "__main__":
    main()
