"""Shares of a roof that `satura.runtime.cpu.roofs` has measured."""


class Shares:
    """Prints shares of a roof. Nothing can pass its roof, so a share above 100% shows a faulty measurement."""

    def __init__(self):
        self.faults = []

    def text(self, what, share):
        if share <= 1:
            return f"{share:.0%}"
        self.faults.append(f"{what} ({share:.1%})")
        return "fault"

    def check(self):
        """End the program with an error if there was a fault."""
        if self.faults:
            cause = "the probe reads too little, the machine's speed changed, or the work is overcounted"
            raise SystemExit(f"above the roof: {'; '.join(self.faults)}. Either {cause}.")
