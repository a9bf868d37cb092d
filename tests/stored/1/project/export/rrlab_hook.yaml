{
  "model_list": [
    {
      "model_name": "rrlab",
      "litellm_params": {
        "model": "openai/base",
        "api_base": "http://127.0.0.1:8002/v1",
        "api_key": "none"
      }
    },
    {
      "model_name": "rrlab@short",
      "litellm_params": {
        "model": "openai/short",
        "api_base": "http://127.0.0.1:8001/v1",
        "api_key": "none"
      }
    },
    {
      "model_name": "rrlab@base",
      "litellm_params": {
        "model": "openai/base",
        "api_base": "http://127.0.0.1:8002/v1",
        "api_key": "none"
      }
    }
  ],
  "litellm_settings": {
    "callbacks": [
      "rrlab_hook.hook"
    ]
  }
}
