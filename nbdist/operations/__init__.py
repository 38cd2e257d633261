"""Things that are done with a cluster: compares, memory reports, pdb, reruns and checks."""
