- {op: test, path: /spec/template/spec/containers/0/name, value: redis}
- op: add
  path: /spec/template/spec/volumes/-
  value: {name: tls, secret: {secretName: affix-tls}}
- op: add
  path: /spec/template/spec/containers/0/volumeMounts/-
  value: {name: tls, mountPath: /tls, readOnly: true}
- op: add
  path: /spec/template/spec/containers/0/env/-
  value: {name: CLI_OPTIONS, value: --tls --cacert /tls/ca.crt}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --port 0}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-port 6379}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-cert-file /tls/tls.crt}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-key-file /tls/tls.key}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-ca-cert-file /tls/ca.crt}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-auth-clients no}
- {op: add, path: /spec/template/spec/containers/0/args/-, value: --tls-replication yes}
