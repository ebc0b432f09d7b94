from affix.cluster.api.bodies import Json as Json
