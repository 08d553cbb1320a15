"""The errors that Satura raises on purpose. Every layer raises these, and users catch them."""


class SaturaError(Exception):
    """The base of every error below."""


class OptionError(SaturaError, ValueError):
    """An option has an unknown name or a value that makes no sense."""


class ShapeError(SaturaError, ValueError):
    """Shapes do not fit an op, or an input is not of the shape that was compiled."""


class DTypeError(SaturaError, TypeError):
    """A dtype does not fit an op, or an input is not of the dtype that was compiled."""


class UnsupportedError(SaturaError, NotImplementedError):
    """The program uses something that cannot be lowered to the primitives."""


class ToolchainError(SaturaError, RuntimeError):
    """The C compiler is missing, or it failed."""


class DeviceError(SaturaError, RuntimeError):
    """The device that was asked for is absent, or it failed."""


class FileFormatError(SaturaError, ValueError):
    """A plan file or an exported cache is damaged, is of a newer format, or is for other hardware."""


class ModelError(SaturaError, ValueError):
    """A language model cannot be found or read, or a prompt does not suit it."""


class OpError(SaturaError, ValueError):
    """A predefined op is described wrongly, does not compile, or does not compute its meaning."""


class ScheduleError(SaturaError, RuntimeError):
    """A schedule fails its static check, as a megakernel that could deadlock does. It is a bug in Satura."""


def first_line(error: BaseException | str) -> str:
    """The part of another library's long message that is worth quoting."""
    return str(error).strip().partition("\n")[0]
