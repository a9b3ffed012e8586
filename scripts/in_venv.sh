#!/usr/bin/env bash
# Usage: scripts/in_venv.sh COMMAND [ARGUMENTS]
# Runs a command with the development environment, .venv, up to date and on the PATH.
source "$(dirname "$0")/environment.sh"
set_up dev
exec "$@"
