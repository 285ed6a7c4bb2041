-- Records an internal error for users to see.
-- ARGV: a sentence.
--#include internal_errors
report_internal_error(ARGV[1])
