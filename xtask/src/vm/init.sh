#!/busybox sh
# shellcheck shell=dash
# The guest's first process: enters the host's files, and hands over to /job.
set -eu

/busybox mkdir -p /bin /host /host-tmp
/busybox --install -s /bin
export PATH=/bin

for module in /modules/*; do
    [ ! -f "$module" ] || insmod "$module"
done
ip link set lo up
hostname guest

mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/pts /host/dev/shm
mount -t devpts devpts /host/dev/pts
mount -t tmpfs tmpfs /host/dev/shm
mount -t tmpfs tmpfs /host/run
ln -s /proc/self/fd /host/dev/fd
ln -s fd/0 /host/dev/stdin
ln -s fd/1 /host/dev/stdout
ln -s fd/2 /host/dev/stderr

# A writable /tmp must not hide a checkout or a cache that lies in the host's.
mount --bind /host/tmp /host-tmp
mount -t tmpfs tmpfs /host/tmp
for entry in /host-tmp/*; do
    mirror=/host/tmp/${entry##*/}
    if [ -d "$entry" ]; then mkdir "$mirror"; else touch "$mirror"; fi
    # The host may have removed it meanwhile, or keep it from us.
    mount --bind "$entry" "$mirror" 2>/dev/null || true
done

cp /busybox /job /command /host/run
exec switch_root /host /run/busybox sh /run/job
