"""Writes deploy/haproxy.cfg, which is what `logitree compose` gives for two replicas."""

from pathlib import Path

from logitree_cli.commands.compose import proxy_config

if __name__ == "__main__":
    (Path(__file__).parents[1] / "deploy/haproxy.cfg").write_text(proxy_config(2))
