def brief(completion_ids, **kwargs):
    return [-len(ids) for ids in completion_ids]
