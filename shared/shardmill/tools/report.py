from shardmill.tools.summary import show_build as show_outcome

__all__ = ["show_outcome"]
