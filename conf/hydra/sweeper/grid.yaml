# Every combination of the swept values. It needs no plugin.
params: null # swept values from a YAML file, such as {anchors.k: "1,3,6"}
paired: null # keys whose values go together, such as [data.size, optimizer.lr]
