from affix.cluster.api.tools.prompting import CallableTools as CallableTools
