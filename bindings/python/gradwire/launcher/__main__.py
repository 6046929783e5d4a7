"""`python -m gradwire.launcher` is gradwire-run."""

from gradwire.launcher.main import main

main()
