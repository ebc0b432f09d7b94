# Starts a server or a Sentinel. Each keeps who is primary in its own file, so redis-0 is only the first.
set -eu
role=$1
shift
file=/data/$role.conf

if [ ! -s "$file" ]; then
    if [ "$role" = sentinel ]; then
        cat <<END
sentinel resolve-hostnames yes
sentinel announce-hostnames yes
sentinel announce-ip $POD_NAME
sentinel monitor affix redis-0 6379 2
sentinel down-after-milliseconds affix 5000
sentinel failover-timeout affix 15000
END
    elif [ "$POD_NAME" != redis-0 ]; then
        echo "replicaof redis-0 6379"
    fi > "$file"
fi

# The Secret's password, and the arguments' ports, replace those that Redis saved.
{
    grep -Ev '^(user|port|tls-[a-z-]+|requirepass|masterauth|sentinel auth-pass) ' "$file" || true
    echo "requirepass $REDISCLI_AUTH"
    if [ "$role" = sentinel ]; then
        echo "sentinel auth-pass affix $REDISCLI_AUTH"
    else
        echo "masterauth $REDISCLI_AUTH"
    fi
} > "$file.new"
mv "$file.new" "$file"

# Affix clears deleted text from the primary's log. A replica's log and last full copy hold it too.
if [ "$role" = sentinel ]; then
    while sleep 300; do
        redis-cli ${CLI_OPTIONS:-} bgrewriteaof || true
        rm -f /data/dump.rdb
    done &
fi
exec redis-server "$file" "$@"
