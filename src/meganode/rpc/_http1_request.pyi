from typing import Any

from meganode.rpc._http import HttpSession, Request

def new_http1_request(connection: HttpSession) -> Request[Any]: ...
