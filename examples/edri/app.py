"""An ordinary EDRI application: `app.py shop` places an order a second, and `app.py warehouse` prints them.

It needs `pip install edri`, and knows nothing of Turnout. See switch.yaml for how to run it.
"""

import itertools
import multiprocessing
import sys
import threading
import time

from edri import EDRI
from edri.abstract import ManagerBase
from edri.dataclass.event import Event, event


@event(shareable=True)
class Order(Event):
    number: int


class Shop(ManagerBase):
    def after_start(self) -> None:
        super().after_start()
        threading.Thread(target=self.sell, daemon=True).start()

    def sell(self) -> None:
        for number in itertools.count(1):
            self.router_queue.put(Order(number=number))
            time.sleep(1)


class Warehouse(ManagerBase):
    def solve_req_order(self, event: Order) -> None:
        print(f"packing order {event.number}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] not in (["shop"], ["warehouse"]):
        sys.exit("usage: app.py shop|warehouse")
    multiprocessing.set_start_method("fork")
    application = EDRI()
    application.add_component(Shop() if sys.argv[1] == "shop" else Warehouse())
    application.start_connector()
    application.run()
