# The first process of a node's namespaces, in the node's folder. It isn't the machine's root.
# It says when the network is there, waits for a line, and ends the node when its input ends.
set -eu
hostname node
mount -t sysfs sysfs /sys
for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs "$folder"; done
mount -t tmpfs tmpfs /sys/fs/cgroup
for controllers in $HIERARCHIES; do
    folder=/sys/fs/cgroup/${controllers#*name=}
    mkdir "$folder"
    mount -t cgroup -o "$controllers" cgroup "$folder"
done
mount --make-rshared /

# Pods and Services are all that there is a route to.
ip link set lo up
ip link add cni0 up type bridge
ip address add 10.77.0.1/24 dev cni0
ip route add 10.96.0.0/24 dev cni0
mkdir cni
cat > cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
    "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
    "ipam": {"type": "host-local", "subnet": "10.77.0.0/24", "routes": [{"dst": "10.96.0.0/24"}]}
}]}
END

cat > containerd.toml <<END
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "docker.io/library/redis:7.2-alpine"
disable_apparmor = true
restrict_oom_score_adj = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni"}
END
containerd --config containerd.toml &> containerd.log &

cat > kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
featureGates: {KubeletInUserNamespace: true}
failCgroupV1: false
failSwapOn: false
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
clusterDNS: [10.77.0.1]
clusterDomain: cluster.local
resolvConf: ""
podLogsDir: $PWD/logs
# The disk is the machine's, and how full it is says nothing about the pods.
evictionHard: {memory.available: 100Mi}
imageGCHighThresholdPercent: 100
END
cat > Corefile <<END
cluster.local {
    bind 10.77.0.1
    kubernetes {
        kubeconfig $PWD/kubeconfig test
    }
}
END

echo
read -r
config=--kubeconfig=kubeconfig
./kubelet $config --config=kubelet.yaml --root-dir="$PWD/pods" --node-ip=10.77.0.1 &> kubelet.log &
./kube-proxy $config --cluster-cidr=10.77.0.0/24 --conntrack-max-per-core=0 &> proxy.log &
./kube-scheduler $config --leader-elect=false --secure-port=0 &> scheduler.log &
./kube-controller-manager $config --leader-elect=false --secure-port=0 &> controllers.log &
./coredns &> coredns.log &
cat > /dev/null
