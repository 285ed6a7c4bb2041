-- Records a fault for users to see.
-- ARGV: a sentence.
--#include faults
report_fault(ARGV[1])
