"""All that is particular to CANN: functions over files and data, with no Redis and no Celery."""
