# shellcheck shell=dash
# Runs the command and powers off. Its output goes to the second serial port, its status to the third.
stty() { /run/busybox stty "$@"; }

exec 3>/dev/ttyS1
stty -F /dev/ttyS1 -opost
/bin/sh /run/command </dev/null >&3 2>&3 3>&-
echo $? >/dev/ttyS2
# Changing a port's settings waits until all that was written to it has left.
stty -F /dev/ttyS1 opost
/run/busybox poweroff -f
