-- Keeps a fault for people to see.
-- ARGV: a sentence.
--#include faults
report_fault(ARGV[1])
