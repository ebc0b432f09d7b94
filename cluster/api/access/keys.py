from affix.cluster.api.auth import read_keys as read_keys
