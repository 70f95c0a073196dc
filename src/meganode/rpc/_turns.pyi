from meganode.rpc._http import HttpSession
from meganode.rpc._share import Share

class TurnTakingSession(HttpSession):
    def join(self, share: Share) -> None:
        """From now on, all its work is done in this share's turns."""
