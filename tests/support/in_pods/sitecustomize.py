"""Every Python in a test's container runs this first.

Even when told its address, Ray looks it up again from the route to a public server. That sends
nothing, but a test has no business with such an address, so here it is told the answer.
"""

import os
import sys
from importlib.machinery import PathFinder


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "ray._private.services":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_answer(module):
            execute(module)
            module.node_ip_address_from_perspective = lambda *_: os.environ["HOST_ADDRESS"]

        spec.loader.exec_module = execute_and_answer
        return spec


sys.meta_path.insert(0, _Finder)
