from affix.cluster.api.generation.output_parser import Thinking as Thinking
