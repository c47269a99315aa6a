"""Every dtype of the installed torch."""

import torch

QUANTIZED = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
_ALL = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
UNQUANTIZED = sorted(_ALL - set(QUANTIZED), key=str)
