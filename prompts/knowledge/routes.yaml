# The root's rules: regular expressions that are searched for in the question, in any case. The first that fits wins.
profile: '\bhow\b.*\b(to profile|(do|can|should) (i|we) profile|collect|capture|record)|^\W*(please )?(profile|collect|capture|record)\b|(which|what) (counters|profiler|metrics)'
diagnose: 'regress|\bdiff\b|compar|\b(slower|faster) than\b|\b(got|get|became|gotten) (slower|faster|worse)|what changed|reject|verdict|wrong|incorrect|\bcorrect|\bfail|mismatch|diagnos'
recommend: 'recommend|suggest|optimi[sz]|speed (it|this|\w+)? ?up|faster|improve|\bfix\b|what (should|can|to)|worth|\bgain'
analyse: 'analy[sz]|bottleneck|\bbound\b|\bhot|where\b.*\btime|\bslow|throttl|occupancy|bandwidth|roofline|\bgaps?\b|idle|utili[sz]'
