from tests.launcher.launch import launch

__all__ = ["launch"]
