"""When slots fall: cron, intervals, RRULE, zones and calendars. Pure, with time as an argument."""
