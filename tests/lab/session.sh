# Runs in the guest as process 1: lays the cables, runs command.sh, reports and powers off.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
exchange=/.lab/exchange

cable_end() { # NUMBER ADDRESS
    echo "address add $2/24 dev net$1"
    echo "link set net$1 up"
    # The far end's address is local too. These rules come before the local table, so what rxeN
    # sends goes down its cable and not through lo, unless it is addressed to rxeN itself.
    echo "rule add priority 10 oif net$1 to $2 table local"
    echo "rule add priority 20 oif net$1 table main"
}

cable() { # NUMBER NUMBER SUBNET
    echo "link add net$1 mtu 9000 type veth peer name net$2 mtu 9000"
    cable_end "$1" "$3.1"
    cable_end "$2" "$3.2"
}

ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

echo 1 >/proc/sys/net/ipv4/conf/all/accept_local # packets arrive from this host's own addresses
{
    echo "link set lo up"
    echo "rule add priority 30 table local"
    echo "rule delete priority 0"
    cable 0 1 192.0.2
    cable 2 3 198.51.100
} | ip -batch -

# Soft-RoCE often breaks a queue pair when it retransmits, so a cable must keep every packet, in
# order. A veth queues a packet on the CPU that sent it, and the replies to large reads overflow the
# usual 1000 places there. Receive packet steering gives each flow one CPU, and so one queue.
echo 65536 >/proc/sys/net/core/netdev_max_backlog
for cpus in /sys/class/net/net*/queues/rx-*/rps_cpus; do
    echo 3 >"$cpus"
done

for n in 0 1 2 3; do
    echo "link add rxe$n type rxe netdev net$n"
done | rdma -b -
ulimit -l unlimited
ulimit -n 65536

# The command gets pipes rather than the files, which `>/dev/stderr` would truncate.
mkfifo /.lab/stdout /.lab/stderr
cat /.lab/stdout >>$exchange/stdout &
relays=($!)
cat /.lab/stderr >>$exchange/stderr &
relays+=($!)

status=0
bash $exchange/command.sh </dev/null >/.lab/stdout 2>/.lab/stderr || status=$?

# A process left in the background can hold the pipes open, so this wait has a limit.
for _ in {1..40}; do
    [[ -d /proc/${relays[0]} || -d /proc/${relays[1]} ]] || break
    sleep 0.05
done

echo $status >$exchange/status
echo o >/proc/sysrq-trigger
sleep 60 # powering off is asynchronous, and process 1 must outlast it
